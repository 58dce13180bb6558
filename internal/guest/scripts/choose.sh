# How a call that is about no command finds the best spool.

# Anybody can make a name under /var/tmp, so that one must be our own.
spool_works() {
	[[ $place == var && -e $spool ]] && [[ -L $spool || $EUID != 0 && ! -O $spool ]] && return 1
	[[ -d $claims ]] || make_folders || return
	[[ -w $spool && -w $state && -w $claims ]]
}

# A folder that the operator named may hold other things, and is never moved.
mend_spool() {
	local unusable=$spool
	[[ -d $spool && ! -L $spool ]] && chmod u+rwx -- "$spool" && unusable=$state
	[[ $place == set && -d $spool ]] && unusable=$state
	spool_works || { mv -T -- "$unusable" "$unusable.unusable-$SMGUEST_NONCE" && spool_works; }
}

# choose_spool sets place, and uses it. The owner of a full disk must be let in
# to clear it, so a spool that there is no room for will do.
choose_spool() {
	for place in "${places[@]}"; do
		use_spool "$place"
		spool_works || disk_is_full || mend_spool || continue
		return 0
	done
	answer r spool
}
