# This supervises an interactive shell, on the terminal's own session.

# Bash reads no file of ours after a login profile, so the profile is read from
# the file that then applies the job's environment.
startup_file() {
	echo '[ -r /etc/profile ] && . /etc/profile'
	echo 'if [ -r ~/.bash_profile ]; then . ~/.bash_profile; elif [ -r ~/.bash_login ]; then . ~/.bash_login'
	echo 'elif [ -r ~/.profile ]; then . ~/.profile; elif [ -r ~/.bashrc ]; then . ~/.bashrc; fi'
	echo "$SMGUEST_COMMAND"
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
