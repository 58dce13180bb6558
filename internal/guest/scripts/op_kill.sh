settle_gate 0
[[ -e $claim.job ]] && rm -f -- "$claim.job"
[[ $gate == lost ]] && answer l claim
[[ $gate == run ]] || answer k not_started
[[ $ended ]] && answer k already_ended "$ended"
stop_claim || answer l pid
# A command that has no pid yet stops by itself, but only if it can see why.
[[ $pid || $outcome ]] || ! alive "$keeper" "$keeper_ticks" || exit 1
found=''
[[ ! $outcome ]] && survey && found=1
end_tree || answer u
await_end
[[ $outcome == "$SMGUEST_REASON" || $found ]] && answer k cancelled "${ended:-$SMGUEST_REASON,0,0}"
answer k already_ended "${ended:-${outcome:-exited},0,0}"
