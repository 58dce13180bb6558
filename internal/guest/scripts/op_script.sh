# This runs another package's script in a shell of its own.
need_home
lacks base64 && answer r "$why"
choose_spool
cd -- "$HOME" || answer r home
export SPOOL=$spool STAGING=${TMPDIR:-/tmp}
unset SMGUEST_PROGRAM
# Its output is held back until it ends, so that heartbeats can be sent meanwhile.
exec {report}< <(
	exec 8>&1
	complaint=$(
		exec 9>&1
		"$BASH" -c 'eval "$SMGUEST_SCRIPT"' 2>&9 8>&- 9>&- | base64 -w 0 >&8
		echo " ${PIPESTATUS[0]}"
	)
	printf '\n%s\0' "$complaint"
)
output=''
until IFS= read -r -d '' -t 0.2 -u "$report" part; do
	(($? > 128)) || exit 1
	output+=$part
	beat
done
output+=$part
ending=${output#*$'\n'}
data_frame o "${output%%$'\n'*}" </dev/null
complaint=${ending% *}
((${#complaint} <= 500)) || complaint=${complaint: -500}
hex "$complaint"
answer d "${ending##* }" "$hex"
