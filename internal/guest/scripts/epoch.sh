# An epoch names one claims folder in one boot. Only there does a missing claim
# prove that a command has not started.

# read_epoch PLACE sets epoch. A crash can lose a claim that was not yet on disk,
# so the boot is part of it. So is the time at which the file's inode last
# changed, which no copy of an older folder can bring back.
read_epoch() {
	local name times
	epoch=''
	read -r name <"$claims/epoch" && [[ $name ]] || return
	read -r -a times < <(stat -c '%.9Z %.9Y' -- "$claims/epoch") || return
	if [[ $1 ]]; then
		epoch=$1-$name-${times[0]//[!0-9]/}-$boot
	elif [[ ${times[0]} == "${times[1]}" ]]; then
		# An epoch without a place has no time either, but "cp -a" still shows.
		epoch=$name-$boot
	fi
}

same_epoch() {
	read_epoch "$SMGUEST_PLACE" && [[ $epoch && $epoch == "$SMGUEST_EPOCH" ]]
}
