# A session may have worked in any of the spools. A start looks for the mark in
# all of them, but an older consumer's looks only in its own.
shopt -s nullglob
failed='' closed='' stopped=() listed=()
close_session() {
	[[ -d $state/closed ]] || make_folders "$state/closed"
	: >>"$state/closed/$SMGUEST_SESSION" || [[ -e $state/closed/$SMGUEST_SESSION ]] || disk_is_full
}

folders=()
for place in "${places[@]}"; do
	use_spool "$place"
	folders+=("$claims")
	[[ -d $claims ]] && close_session && closed=1
done
for place in "${places[@]}"; do
	use_spool "$place"
	[[ $closed ]] || { close_session && closed=1; }
done
# What runs is ended even if the session cannot be marked as closed.
[[ $closed ]] || failed=1
for folder in "${folders[@]}"; do listed+=("$folder"/*.*); done
find_removed '*.*' "${folders[@]}"
for claim in "${listed[@]}" "${removed[@]}"; do
	beat
	[[ -f $claim ]] && read -r kind _ session _ <"$claim" || continue
	[[ $kind == claim && $session == "$SMGUEST_SESSION" ]] && open_claim || continue
	read_claim
	if [[ ! -w $claim && ! $ended && ${gate:-run} == run ]]; then
		SMGUEST_ROOT_IF_NEEDED='' switch_account
		{ [[ ! $gate ]] || alive "$keeper" "$keeper_ticks"; } && failed=1
		continue
	fi
	[[ $gate ]] || { record tomb && read_claim; } || failed=1
	[[ -e $claim.job ]] && rm -f -- "$claim.job"
	[[ $gate == run && ! $ended ]] && stop_claim && stopped+=("$claim")
done
end_tree && [[ ! $failed ]] || answer u
for claim in "${stopped[@]}"; do
	[[ -f $claim ]] && open_claim && read_claim && await_end
done
answer k cancelled
