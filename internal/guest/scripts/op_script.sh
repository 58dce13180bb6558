# This runs another package's script in a shell of its own.
need_home
lacks base64 && answer r "$why"
choose_spool
cd -- "$HOME" || answer r home
export SPOOL=$spool STAGING=${TMPDIR:-/tmp}
unset SMGUEST_PROGRAM
exec 8>&1
# The script's complaints are followed by its exit code, and then by data_frame's.
ending=$(
	exec 9>&1
	"$BASH" -c 'eval "$SMGUEST_SCRIPT"' 2>&9 8>&- 9>&- | data_frame o >&8
	echo " ${PIPESTATUS[*]}"
)
[[ $ending == *' 0' ]] || exit 1
ending=${ending% *}
complaint=${ending% *}
((${#complaint} <= 500)) || complaint=${complaint: -500}
hex "$complaint"
answer d "${ending##* }" "$hex"
