# The follower sends a command's output from descriptors 7 and 8. It may be
# killed at any moment, and the command does not notice.

# send_new KIND sends what is new on standard input. Bash cannot peek, so the
# byte that proves there is something is encoded here.
send_new() {
	local byte digits=ABCDEFGHIJKLMNOPQRSTUVWXYZabcdefghijklmnopqrstuvwxyz0123456789+/
	IFS= read -r -d '' -n 1 byte || return 0
	printf -v byte %d "'$byte"
	data_frame "$1" "${digits:(byte & 255) >> 2:1}${digits:(byte & 3) << 4:1}=="
}

# seek OFFSET moves standard input, and fails if the file has been cut.
seek() {
	(($1)) || return 0
	(($(stat -c %s -) >= $1)) && dd iflag=skip_bytes skip="$1" count=0 status=none
}

# open_output STDOUT STDERR
open_output() {
	[[ -f $1 && -f $2 ]] && exec 7<"$1" 8<"$2" && seek "${SMGUEST_STDOUT:-0}" <&7 && seek "${SMGUEST_STDERR:-0}" <&8
}

# find_output prefers a living supervisor, which holds the output even if it was removed.
find_output() {
	{ alive "$keeper" "$keeper_ticks" && open_output "/proc/$keeper/fd/5" "/proc/$keeper/fd/6"; } ||
		open_output "$dir/stdout" "$dir/stderr" || answer l output
}

# await_news waits for the supervisor's bell, if we have it, or for the next look.
await_news() {
	if [[ $bell ]]; then
		read -r -t 0.1 -u "$bell" _
		(($? == 1)) && bell=''
	else
		nap 0.1
	fi
}

announce() {
	announced=1
	hex "$dir"
	frame s "$pid" "$hex"
	[[ $SMGUEST_BACKGROUND ]] && answer x running 0 0
}

# The claim is read before the output, so nothing comes after its end.
follow() {
	local announced='' gone='' place=$followers looks=0
	LC_ALL=C
	while :; do
		read_claim
		answer_unless_running
		[[ $pid && ! $announced ]] && announce
		if [[ $announced ]]; then
			send_new o <&7
			send_new e <&8
			[[ $ended ]] && answer x "$ended"
		fi
		if [[ $gone ]]; then
			[[ $gate ]] && answer l supervisor
			record tomb || exit 1
			gone=''
			continue
		fi
		# Some providers go on reading for a client that has left, so a failed
		# write is not the only sign of having been replaced.
		((followers - place < 4)) || exit 1
		beat
		if [[ ! $bell ]] && ((looks++ % 8 == 0)); then
			[[ $gate ]] && alive "$keeper" "$keeper_ticks" || { gone=1 && continue; }
		fi
		await_news
	done
}

# attach follows a command that another call may have started.
attach() {
	bell=''
	settle_gate 250
	answer_unless_running
	[[ $SMGUEST_BACKGROUND ]] || find_output
	record follow
	read_claim
	follow
}
