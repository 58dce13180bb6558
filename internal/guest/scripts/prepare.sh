# What comes before a command or a terminal runs.

refuse() {
	record refuse "$1"
	read_claim
	answer_unless_running
	answer r "$1"
}

refuse_unwritable() {
	disk_is_full && refuse full
	refuse spool
}

# take_claim succeeds if this call is the one that may start the command.
take_claim() {
	[[ -d $claims ]] || make_folders
	open_claim && record claim "$SMGUEST_NONCE" "${SMGUEST_SESSION:--}" "$boot" $$ "$own_ticks"
	read_claim
	[[ $tag$gate ]] || refuse_unwritable
	[[ $tag == "$SMGUEST_NONCE" && ! $gate ]] || return 1
	# A session is closed before its claims are read, so one of us sees the other.
	if [[ $SMGUEST_SESSION && -e $state/closed/$SMGUEST_SESSION || -e $claim.off ]]; then
		record tomb
		answer n
	fi
	[[ $no_root ]] && refuse root
	locate "$SMGUEST_CWD"
	[[ -e $path ]] || { absence "$path" && refuse denied || refuse missing; }
	[[ -d $path ]] || refuse notdir
	cd -- "$path" || refuse denied
	export SMGUEST_CWD=$path SMGUEST_HOME=$HOME
}
