# A terminal takes no variables, so its job waits in a file that it removes.
if ! take_claim; then
	answer_unless_running
	answer l claim
fi
umask 077
if ! declare -p "${!SMGUEST_SETUP_@}" SMGUEST_CWD >"$claim.job"; then
	rm -f -- "$claim.job"
	refuse_unwritable
fi
hex "$SMGUEST_SPOOL"
answer d "$hex"
