# A write or a removal is claimed as a command is, and its answer is kept in the
# claim, as "end KIND FIELD 0".

# repeat_answer gives the answer of the call that holds the claim, once it has one.
repeat_answer() {
	local gone=''
	settle_gate 250
	# A change may have gone without a claim: on a full disk, where the epoch shows
	# it, or from a consumer of the first release, whose epochs have no place.
	[[ $gate != tomb ]] || { [[ $SMGUEST_PLACE ]] && same_epoch; } || answer l claim
	answer_unless_running
	until [[ $ended || $gone ]]; do
		alive "$keeper" "$keeper_ticks" && nap 0.1 || gone=1
		beat
		read_claim
	done
	[[ $ended ]] || answer l change
	answer "${ended%,*}"
}

# claim_change returns only in the one call that may make the change.
claim_change() {
	enter_claim
	if [[ ! $tag$gate ]]; then
		# The owner of a full disk must be able to clear it. Touching the epoch
		# takes no room, and after that a missing claim proves nothing.
		touch -c -a -- "$claims/epoch" || answer r spool
		[[ -e $claim.off ]] && answer n
		return
	fi
	[[ $tag == "$SMGUEST_NONCE" && $keeper == "$$" ]] || repeat_answer
	[[ -e $claim.off ]] || record run $$ "$own_ticks"
	read_claim
	[[ $gate == run ]] || { record tomb; answer n; }
	answer() {
		record end "$1" "$2" 0
		frame "$@"
		exit 0
	}
}
