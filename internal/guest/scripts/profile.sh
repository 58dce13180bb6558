# These are programs for other shells to run.

read_profile='[ -r /etc/profile ] && . /etc/profile
if [ -r ~/.bash_profile ]; then . ~/.bash_profile; elif [ -r ~/.bash_login ]; then . ~/.bash_login
elif [ -r ~/.profile ]; then . ~/.profile; fi'

# A profile that ends in "exec zsh" or "exit" never gives its shell back. This
# reads it in a subshell, and takes over what it had exported by then.
salvage_profile='IFS= read -r -d "" SMGUEST_EXPORTED < <(
exec 9>&1 &>/dev/null
trap "{ export -p; printf \"\\0\"; } >&9" EXIT
exec() { (($# == 0)) || exit; }
trap() { :; }
'$read_profile'
); eval "$SMGUEST_EXPORTED" 2>/dev/null'
