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

session_is_closed() {
	local place spool state claims
	[[ $SMGUEST_SESSION ]] || return 1
	for place in "${places[@]}"; do
		use_spool "$place"
		[[ -e $state/closed/$SMGUEST_SESSION ]] && return 0
	done
	return 1
}

# take_claim succeeds if this call is the one that may start the command.
take_claim() {
	[[ -e $claim ]] || need_home
	[[ -d $claims ]] || ! lacks mkdir || answer r "$why"
	enter_claim
	[[ $tag$gate ]] || refuse_unwritable
	[[ $tag == "$SMGUEST_NONCE" && ! $gate ]] || return 1
	# A session is closed before its claims are read, so one of us sees the other.
	if session_is_closed || [[ -e $claim.off ]]; then
		record tomb
		answer n
	fi
	[[ $no_root ]] && refuse root
	lacks base64 bash cat mkdir setsid && refuse "$why"
	locate "$SMGUEST_CWD"
	[[ -e $path ]] || { absence "$path" && refuse denied || refuse missing; }
	[[ -d $path ]] || refuse notdir
	cd -- "$path" || refuse denied
	export SMGUEST_CWD=$path SMGUEST_HOME=$HOME
}
