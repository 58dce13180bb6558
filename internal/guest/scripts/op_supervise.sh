# The supervisor runs one command to its end, with or without a follower. It
# inherits the claim (3, 4), the output files (5, 6), any standard input (9) and
# the follower's bell (1).
#
# Output passes through pipes because "> /dev/stderr" would empty a file.

pump() {
	trap '' XFSZ
	ulimit -f $((SMGUEST_LIMIT / 1024 + 1))
	unset "${!SMGUEST_@}"
	exec cat 3>&- 4<&- 5>&- 6>&- 7>&- 8>&- 9<&-
}

# become_command BASH-ARGUMENT... records the pid before it reads the claim, so
# a stop is seen here or its author sees the pid.
become_command() {
	local self=$BASHPID
	inspect "$self"
	record pid "$self" "$p_ticks" "$self" term || { has_token; exit 126; }
	exec 4</proc/self/fd/3
	forget_claim
	read_claim
	[[ $outcome ]] && { has_token; exit 143; }
	echo
	unset SMGUEST_LINE SMGUEST_PROGRAM SMGUEST_SUPERVISOR
	SANDMETER_TAG=$tag exec setsid bash "$@" >&7 2>&8 3>&- 4<&- 5>&- 6>&- 7>&- 8>&- 9<&- {token}<&-
}

# A pipe holds one token, which the shell takes between its profile and the
# command. While the token is there, the command has certainly not begun.
offer_token() {
	exec {token}<<<''
	# Before bash 5.1 that is a file, which every reader would find full.
	[[ -p /proc/self/fd/$token ]] || exec {token}<&- {token}< <(echo)
	export SMGUEST_TOKEN=/proc/$BASHPID/fd/$token
}

# has_token takes it, if it is still there.
has_token() {
	read -r -u "$token" _
}

# run_command starts a second shell if a profile ended or replaced the first.
# Standard input is attached after the profile, so "exec sh" cannot read it.
run_command() {
	local line=$SMGUEST_LINE status
	[[ $SMGUEST_INPUT ]] && SMGUEST_INPUT=/proc/$BASHPID/fd/9
	(become_command -l -c "$line")
	status=$?
	# The caller knows a background command's pid, and may have killed it.
	[[ $SMGUEST_BACKGROUND ]] && ((status > 128 && status != 128 + dismissal)) && return "$status"
	has_token || return "$status"
	exec {token}<&-
	offer_token
	(SMGUEST_SALVAGE=$salvage_profile become_command -c 'eval "$SMGUEST_SALVAGE"; '"$line")
}

launch() {
	exec 7> >(pump >&5)
	pumps[0]=$!
	exec 8> >(pump >&6)
	pumps[1]=$!
	offer_token
	exec {waiter}< <(
		trap : HUP TERM
		run_command
		record exit $?
	)
	# Holding the reading ends makes a command wait, not fail, when a pump stops.
	exec {out}</proc/self/fd/7 {err}</proc/self/fd/8 7>&- 8>&- 9<&-
	pipes=("$out" "$err")
}

# overflowed also counts a pump that failed, as it does on a full disk. One that
# was killed, as by "killall cat", is replaced.
overflowed() {
	local i size status total=0
	for i in 0 1; do
		read -r _ size <"/proc/$$/fdinfo/$((i + 5))"
		((total += size))
		if [[ ${pumps[i]} && ! -e /proc/${pumps[i]} ]]; then
			wait "${pumps[i]}"
			status=$? pumps[i]=''
			((status == 1)) && pump_failed=1
			if ((status > 128)); then
				pump <&"${pipes[i]}" >&$((i + 5)) &
				pumps[i]=$!
			fi
		fi
	done
	((total > SMGUEST_LIMIT || pump_failed))
}

stop() {
	record stop "$1"
	read_claim
	# A full disk may have refused the record.
	outcome=${outcome:-$1}
	[[ $outcome == "$1" ]] && quietly=''
}

# With the pipe open for writing too, this tells whether the token is there, and leaves it.
token_waits() {
	read -r -t 0 <>"$SMGUEST_TOKEN"
}

# dismiss_replacement ends a program that the profile put in the shell's place,
# since one such as "bash -l" never ends by itself. The token is looked at again,
# because the command too may take the shell's place.
dismiss_replacement() {
	local arguments=()
	[[ $pid ]] && token_waits && mapfile -d '' arguments <"/proc/$pid/cmdline"
	[[ ${arguments[0]} && ${arguments[*]} != *SMGUEST_* ]] && token_waits && kill "-$dismissal" "$pid"
}

# Exits ring the waiter's pipe and the files cannot outgrow the limit, so a
# command that has run for a while is looked at only once a second.
watch() {
	local status pause left
	while [[ ! $outcome ]]; do
		((pause = now - began < 2000 ? 200 : 999, left = began + SMGUEST_TIMEOUT - now))
		printf -v pause 0.%03d $((left < 1 ? 1 : left < pause ? left : pause))
		read -r -t "$pause" -u "$waiter" _
		status=$?
		read_claim
		clock
		if ((status == 0)); then
			echo
		elif [[ $outcome ]]; then
			break
		elif ((status == 1)); then
			outcome=unknown quietly=''
		elif ((now - began >= SMGUEST_TIMEOUT)); then
			stop timed_out
		elif overflowed; then
			stop output_limit
		else
			dismiss_replacement
		fi
	done
}

# await_record NAME gives the waiter a moment to set that variable.
await_record() {
	local tries
	for ((tries = 0; tries < 100; tries++)); do
		read_claim
		[[ ${!1} ]] && return
		read -r -t 0.05 -u "$waiter" _
	done
}

# drain waits until what the command wrote is in the files. A filter such as
# ">(tee log)" outlasts the shell, so the pipes get a moment to close, but only
# a moment, since "server &" keeps them open.
drain() {
	local i since=$now pause=0.001
	while { inspect "${pumps[0]:-0}" || inspect "${pumps[1]:-0}"; } && ((now - since < SMGUEST_GRACE)); do
		nap "$pause"
		clock
		((now - since > 10)) && pause=0.02
	done
	for i in 0 1; do
		while [[ ${pumps[i]} ]] && inspect "${pumps[i]}" && ((now - since < 5000)); do
			! read -r -t 0 -u "${pipes[i]}" && inspect "${pumps[i]}" && [[ $p_state == S ]] && break
			nap 0.002
			clock
		done
	done
}

# Whoever polls for a background command's exit_code must not find it empty.
write_exit_code() {
	if [[ $SMGUEST_BACKGROUND ]]; then
		echo "$code" >"$dir/.exit_code" && mv -f -- "$dir/.exit_code" "$dir/exit_code"
	else
		echo "$code" >"$dir/exit_code"
	fi
}

# The signal is VTALRM, which no caller would send.
dismissal=26
SMGUEST_BEAT=0 quietly=quietly pump_failed=0 pumps=()
trap : PIPE HUP TERM
record run $$ "$own_ticks"
read_claim
[[ $gate == run && $keeper == "$$" ]] || exit 0
clock
began=$now
launch
unset "${!SMGUEST_SETUP_@}" SMGUEST_LINE SMGUEST_COMMAND
cd /
watch
if [[ $outcome != exited ]]; then
	await_record pid
	target
	until end_tree "$quietly"; do nap 1; done
	[[ $outcome == unknown ]] && exit 1
	await_record code
fi
clock
took=$((now > began ? now - began : 0)) code=${code:-137}
overflowed
drain
overflowed && [[ $outcome == exited ]] && outcome=output_limit
write_exit_code
record end "$outcome" "$code" "$took"
