# This supervises an interactive shell, on the terminal's own session.

# Bash reads no file of ours after a login profile, so the profile is read from
# the file that then applies the job's environment. That is applied before the
# profile too, for a shell that the profile puts in our place with "exec".
startup_file() {
	local name setup=''
	for name in "${!SMGUEST_SETUP_@}"; do setup+=${!name}; done
	printf '%s\nHOME=%q\n' "$setup" "$HOME"
	echo "$read_profile"
	echo '[ -r ~/.bash_profile ] || [ -r ~/.bash_login ] || [ -r ~/.profile ] || [ ! -r ~/.bashrc ] || . ~/.bashrc'
	printf 'SMGUEST_CWD=%q\n%s\n' "$SMGUEST_CWD" "$setup"
}

# A provider may leave the device to root, and then "> /dev/stderr" is denied.
own_terminal() {
	local device=/proc/$$/fd/0
	: <>"$device" || chmod u+rw "$device" || sudo -n chown "$EUID" "$device" </dev/null >/dev/null
}

become_shell() {
	local self=$BASHPID session=0
	[[ $own_sid == "$$" || /proc/$own_sid/fd/0 -ef /proc/$$/fd/0 ]] && session=$own_sid
	inspect "$self"
	record pid "$self" "$p_ticks" "$session" hup || exit 126
	exec 4</proc/self/fd/3
	forget_claim
	read_claim
	[[ $outcome ]] && exit 143
	unset SMGUEST_PROGRAM
	[[ ${TERM:-dumb} == dumb ]] && export TERM=xterm-256color
	[[ $LC_ALL$LC_CTYPE$LANG ]] || export LANG=C.UTF-8
	SANDMETER_TAG=$tag exec bash --rcfile <(startup_file) -i 2>&5 3>&- 4<&- 5>&- 6>&-
}

# The watchdog's input closes when we end, however that happens.
watchdog() {
	trap '' HUP INT QUIT TSTP
	exec 4</proc/self/fd/3 5>&-
	read -r -t $((SMGUEST_TIMEOUT / 1000 + 1)) _
	(($? > 128)) && record stop timed_out
	forget_claim
	read_claim
	[[ $ended ]] || { target && end_tree; }
}

exec 5>&2 2>/dev/null
SMGUEST_BEAT=0
trap : HUP INT QUIT
# shellcheck disable=SC1090 # Written by op_stage.sh.
. "$claim.job" || exit 126
rm -f -- "$claim.job"
open_claim && record run $$ "$own_ticks" && read_claim
[[ $gate == run && $keeper == "$$" ]] || exit 126
# A provider may not end the stream while any process has the device open.
[[ -t 0 ]] && tree_terminal=/proc/$$/fd/0 && own_terminal
clock
began=$now
exec 6> >(watchdog >/dev/null)
inspect $! && spared[$!]=$p_ticks
(become_shell)
code=$?
record exit "$code"
read_claim
target && end_tree || exit "$code"
clock
record end "$outcome" "$code" $((now - began))
exit "$code"
