# This looks at a command without leaving a trace: it makes no claim, calls
# nothing off, and does not count as a follower.

# send_ends KIND SIZE sends the head and the tail of standard input.
send_ends() {
	local head=$(($2 < SMGUEST_KEEP ? $2 : SMGUEST_KEEP)) tail
	((head)) || return 0
	((tail = $2 - head < SMGUEST_KEEP ? $2 - head : SMGUEST_KEEP))
	{
		dd bs=64K iflag=count_bytes,fullblock count="$head" status=none
		((tail == 0)) || dd bs=64K iflag=skip_bytes,count_bytes,fullblock skip=$(($2 - head - tail)) count="$tail" status=none
	} | data_frame "$1" || exit 1
}

if ! find_claim; then
	# A start may have made it since we looked.
	same_epoch && { [[ -e $claim ]] || answer n; }
	find_claim || answer l claim
fi
clock
limit=$((now + SMGUEST_WAIT))
while [[ ! $ended ]]; do
	[[ $gate == lost ]] && answer l claim
	[[ ${gate:-run} == run && $tag ]] || answer n
	# Before the gate, the keeper is a request, which may leave ahead of its supervisor.
	if [[ $gate ]] && ! alive "$keeper" "$keeper_ticks"; then
		read_claim
		[[ $ended ]] || answer l supervisor
		break
	fi
	beat
	((now < limit)) || break
	nap 0.05
	read_claim
done
[[ $pid ]] || answer n
find_output
{ read -r out_size && read -r err_size; } < <(stat -L -c %s /dev/fd/7 /dev/fd/8) || exit 1
hex "$dir"
frame s "$pid" "$hex"
send_ends o "$out_size" <&7
send_ends e "$err_size" <&8
answer x "${ended:-running,0,0}" "$out_size" "$err_size"
