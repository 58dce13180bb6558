# The files are opened before the command can remove them. They are new ones,
# since something left by an earlier command of this ID may hold the old.
create_output() {
	[[ ! -e $dir && ! -L $dir ]] || rm -rf -- "$dir"
	make_folders "$dir" && exec 5>>"$dir/stdout" 6>>"$dir/stderr" && open_output "$dir/stdout" "$dir/stderr"
}

# Standard input waits on descriptor 9, in a file that has no name.
store_input() {
	local name
	for name in "${!SMGUEST_DATA_@}"; do printf %s "${!name}"; done | base64 -d >"$dir/.stdin" && exec 9<"$dir/.stdin"
	local status=$?
	unset "${!SMGUEST_DATA_@}"
	rm -f -- "$dir/.stdin"
	return "$status"
}

take_claim || attach
[[ $SMGUEST_DATA_00 ]] && export -n "${!SMGUEST_DATA_@}" && export SMGUEST_INPUT=1
create_output && { [[ ! $SMGUEST_INPUT ]] || store_input; } || refuse_unwritable
# The supervisor is nobody's child, so that a provider which kills our group or
# our descendants misses it. It needs a reading position of its own.
exec {bell}< <(SMGUEST_OP=supervise SMGUEST_PROGRAM=$SMGUEST_SUPERVISOR exec setsid -f "$BASH" -c 'eval "$SMGUEST_PROGRAM"' sandmeter </dev/null 4</proc/self/fd/3 7<&- 8<&-)
exec 5>&- 6>&- 9<&-
unset "${!SMGUEST_SETUP_@}" SMGUEST_LINE SMGUEST_COMMAND SMGUEST_SUPERVISOR SMGUEST_PROGRAM
follow
