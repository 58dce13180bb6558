# How a call finds the claim of a command that another call may have started.

# find_removed NAME-PATTERN FOLDER... sets removed to the claims that are deleted,
# but still open in a process, through which they can be reached.
find_removed() {
	local links held name folder real=()
	removed=()
	while read -r links held; do
		[[ $links == 0 ]] || continue
		((${#real[@]})) || mapfile -d '' real < <(realpath -z -m -- "${@:2}")
		name=$(readlink -- "$held")
		for folder in "${real[@]}"; do
			[[ $name == "$folder"/$1' (deleted)' ]] && removed+=("$held")
		done
		beat
	done < <(stat -L -c '%h %n' /proc/[1-9]*/fd/3)
}

# find_claim opens the claim, and fails if there is none.
find_claim() {
	local claim=$claim
	if [[ -e $claim ]]; then
		open_claim && read_claim
		return
	fi
	find_removed "${claim##*/}" "$claims"
	for claim in "${removed[@]}"; do
		open_claim && read_claim && [[ $gate == run ]] && return
	done
	forget_claim
	return 1
}

# A full disk may still take an empty file. It is made before the claim is read
# again, and a start looks for it after claiming, so one sees the other.
plant_tombstone() {
	record tomb && return
	: >>"$claim.off" && read_claim && [[ ! $tag$gate ]] && gate=tomb
}

# settle_gate TRIES makes sure that a command which has not started never will.
# Absence proves something only in the folder that the caller knows. The pause
# lets a removal that is under way reach the epoch too.
settle_gate() {
	if ! find_claim; then
		[[ -d $claims ]] || make_folders
		open_claim && read_claim || exit 1
	fi
	if [[ ! $tag$gate ]]; then
		if same_epoch && nap 0.2 && same_epoch; then plant_tombstone; else record lost; fi
		read_claim
	fi
	local tries=0
	while [[ $tag && ! $gate ]] && ((tries++ < $1)) && alive "$keeper" "$keeper_ticks"; do
		beat
		nap 0.02
		read_claim
	done
	[[ $gate ]] || { record tomb && read_claim; }
	[[ $gate ]] || exit 1
}
