# shellcheck shell=bash disable=SC2154
# Brings home up to date from the staged parts: plan-*, whose records each begin
# with a letter, and files-*, a tar archive. Nothing is touched until all are verified.

# refuse WHY leaves home as it was.
refuse() {
	echo "refused $*"
	rm -rf -- "$stage"
	exit 0
}

# parts STREAM names the parts of a stream, by their count. A restore that started over has left others.
parts() {
	local count=${1^^}_PARTS n
	for ((n = 0; n < ${!count}; n++)); do printf '%s-%06d\n' "$1" "$n"; done
}

unpack() { (cd -- "$stage" && parts "$1" | xargs cat --) | "$codec" -d -c -q; }

planned() { sed -z -n "s/^$1//p" -- "$stage/plan"; }

# set_aside renames the paths on standard input, and notes their new names.
set_aside() {
	local path name aside
	while IFS= read -r -d '' path; do
		name=${path##*/}
		aside=${path%/*}/${name:0:200}.conflict-${ATTEMPT:0:8}
		mv -n -T -- "$path" "$aside" && echo "aside $(printf %s "$aside" | base64 -w 0)"
	done >>"$own/aside"
}

still_folders() {
	local path
	while IFS= read -r -d '' path; do
		[[ -d $path && ! -L $path ]] && printf '%s\0' "$path"
	done
}

[[ $base == "$ATTEMPT" ]] || refuse "the sandbox's files were listed again meanwhile"
[[ $(cd -- "$stage" && { parts plan && parts files; } | xargs sha256sum -- | sha256sum) == "$SUMS  -" ]] || refuse "the files were damaged on their way into the sandbox"
read -r blocks block_size < <(stat -f -c '%a %S' .)
((blocks * block_size >= NEEDED)) || refuse "the sandbox's disk has too little room"
unpack plan >"$stage/plan" && planned B | sort -z -T "$own" -o "$own/replaced" && planned T >"$own/touched.new" || refuse "the sandbox's disk is full"
# What is in the way and not in the base was written since the scan, or is ignored. No checkpoint has it.
describe_touched "$own/touched.new" | comm -z -23 - "$own/replaced" | sed -z '/^0 0 d /d' | paths_of >"$stage/unsaved" || refuse "the sandbox's disk is full"

planned C | tr '\0' '\n' >>"$own/aside" || refuse "the sandbox's disk is full"
echo "$boot $EPOCHSECONDS" >"$own/unflushed" && : >"$own/half" && mv -- "$own/touched.new" "$own/touched" || refuse "the sandbox's disk is full"
planned W | xargs -0r chmod u+rwx -- 2>/dev/null
set_aside <"$stage/unsaved"
planned R | xargs -0r rm -f -- 2>/dev/null
# A folder that still holds ignored files stays.
planned D | xargs -0r rmdir -- 2>/dev/null
planned K | still_folders | set_aside
umask 022
unpack files | tar -x -f - -b 128 --ignore-zeros --preserve-permissions --no-same-owner --warning=none 2>"$stage/errors"
status=("${PIPESTATUS[@]}")
umask 077
((status[0] < 128 && status[1] < 128)) || fail "the restore was interrupted"
# A folder that another account owns keeps its mode and time, which is no failure.
problem=$(sed -E '/: Cannot (utime|change mode)|^tar: Exiting with/d;s/.*: //;q' -- "$stage/errors")
if [[ $problem ]] || ((status[0])) || { ((status[1])) && [[ ! -s $stage/errors ]]; }; then
	echo "failed $problem"
	rm -rf -- "$stage"
	absorb_restore "$seen"
else
	rm -rf -- "$stage"
	absorb_restore "$SEEN"
fi
echo "$boot $EPOCHSECONDS" >"$own/unflushed"
rm -f -- "$own/half"
report_aside
