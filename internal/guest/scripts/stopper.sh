# stop_claim asks the open claim's command to stop, and adds it to the tree.
# Without a supervisor nothing is recorded, as the outcome is unknown.
stop_claim() {
	if alive "$keeper" "$keeper_ticks"; then
		record stop "$SMGUEST_REASON"
		# Followers wait for the supervisor, which a command can suspend.
		[[ $p_state == T && $keeper == [1-9]* ]] && kill -CONT "$keeper"
		read_claim
		[[ $outcome == exited ]] && return 0
	else
		read_claim
		[[ $ended || $outcome == exited ]] && return 0
	fi
	[[ ! $pid || $claim_boot != "$boot" ]] || target
}

# await_end gives the supervisor a moment to finish the spool.
await_end() {
	local tries=0
	while [[ ! $ended ]] && ((tries++ < 200)) && alive "$keeper" "$keeper_ticks"; do
		nap 0.01
		beat
		read_claim
	done
}

LC_ALL=C
