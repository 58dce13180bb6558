# shellcheck shell=bash disable=SC2154
# Compares home with the base, and stages what differs: the file "changes", and packs of the files' contents.

# report_quiet says whether no command, and nothing that one left running, is alive.
report_quiet() {
	local busy
	busy=$(printf '%s\0' /proc/[0-9]*/environ | xargs -0r grep -slZz '^SANDMETER_TAG=' | xargs -0r grep -slzxF -- "HOME=$HOME")
	[[ $busy ]] || echo quiet 1
}

# differences writes the records that only the new listing has to $own/added, and the base's to $own/removed.
differences() {
	local old=$own/$base.list new=$own/$ATTEMPT.list
	if [[ $identity == "$(identify "$base")" ]]; then
		comm -z -13 -- "$old" "$new" >"$own/added" && comm -z -23 -- "$old" "$new" >"$own/removed"
	else
		# The disk has been copied, so every inode and ctime is new and says nothing.
		sort -z -T "$own" -t ' ' -k 3 -- "$old" "$new" | uniq -z -u -f 2 | sort -z -T "$own" -o "$own/unlike" &&
			comm -z -12 -- "$own/unlike" "$new" >"$own/added" && comm -z -12 -- "$own/unlike" "$old" >"$own/removed"
	fi
}

count() { tr -dc '\0' | wc -c; }

# report_unreadable counts the paths that stay behind though nobody chose that. The template's own are no loss.
report_unreadable() {
	[[ -s $own/unreadable ]] || return 0
	: >>"$own/birth.unreadable"
	echo "unreadable $(sort -z -T "$own" -- "$own/unreadable" | comm -z -23 - "$own/birth.unreadable" | count)"
}

only_files() { grep -az '^[^ ]* [^ ]* f ' || (($? == 1)); }

compress() { "$codec" -1 -q -c; }

# in_background COMMAND... yields the processor, unless an acquire waits. A kernel that shares the processor out
# by session ignores renice between sessions, so the command gets one of its own, and lowers that one's share.
in_background() {
	if [[ $URGENT ]]; then
		"$@"
	else
		# shellcheck disable=SC2016
		setsid -w bash -c '{ echo 10 >/proc/self/autogroup; } 2>/dev/null; exec "$@"' _ "$@"
	fi
}

# mark_unread NAMES spoils the time of each listed file that tar could not read, so that the next scan finds it again.
# It may come back with its record unchanged, as when its folder was moved away for a moment.
mark_unread() {
	local listing=$own/$ATTEMPT.list
	"$codec" -d -c -q <"$1.pack" | tar -t -f - --quoting-style=literal >"$stage/read" || return
	tr '\0' '\n' <"$1" | { grep -avxF -f "$stage/read" || (($? == 1)); } >"$stage/missed" || return
	grep -azF -f "$stage/missed" -- "$stage/files" >"$stage/unread" || (($? == 1)) || return
	{ comm -z -23 -- "$listing" "$stage/unread" && comm -z -12 -- "$listing" "$stage/unread" | sed -z -E 's/^(([^ ]* ){5})[^ ]*/\1unread/'; } |
		sort -z -T "$own" -o "$own/marked" && mv -f -- "$own/marked" "$listing"
}

# pack_one CODEC NAMES writes NAMES.pack and NAMES.errors.
pack_one() {
	tar -c -f - -b 128 --format=posix --pax-option=exthdr.name=x,delete=atime,delete=ctime --numeric-owner --owner=0 --group=0 \
		--no-recursion --hard-dereference --ignore-failed-read --null --no-unquote -T "$2" 2>"$2.errors" | "$1" -1 -q -c >"$2.pack"
	# 1 means that a file changed while it was read. The next scan finds it again.
	((PIPESTATUS[0] <= 1 && PIPESTATUS[1] == 0))
}

# pack BYTES FILES cuts the files into packs of about 32 MiB or 8,192 files. That is most of a checkpoint's work, so it makes two at a time.
pack() {
	local lists names packs=$(($1 / 33554432 > $2 / 8192 ? $1 / 33554432 + 1 : $2 / 8192 + 1))
	split -t '\0' -d -a 6 -l $((($2 + packs - 1) / packs)) -- "$stage/names" "$stage/names." || return
	lists=("$stage"/names.*)
	printf '%s\0' "${lists[@]}" | in_background xargs -0 -n 1 -P 2 bash -c "$(declare -f pack_one)"'; pack_one "$@"' _ "$codec" || return
	for names in "${lists[@]}"; do
		! grep -aq ': Cannot ' -- "$names.errors" || mark_unread "$names" || return
		echo "pack $(stat -c %s -- "$names.pack")"
	done
}

stage_changes() {
	local files bytes
	: >"$stage/whole"
	if [[ $WHOLE ]]; then
		grep -azF -f <(base64 -d <<<"$WHOLE") -- "$own/$ATTEMPT.list" >"$stage/whole" || (($? == 1)) || return
	fi
	sort -z -m -u -- "$own/added" "$stage/whole" | only_files >"$stage/files" || return
	files=$(count <"$stage/files")
	bytes=$(($(cut -z -d ' ' -f 4 -- "$stage/files" | tr '\0' +)0))
	echo "bytes $bytes"
	if ((bytes > MAX_BYTES || files > MAX_FILES)); then
		echo "too_large $files"
		rm -rf -- "$stage"
		exit 0
	fi
	{ sed -z 's/^/A/' -- "$own/added" && sed -z 's/^/R/' -- "$own/removed" && sed -z 's/^/W/' -- "$stage/whole" && cat -- "$own/hidden"; } |
		compress >"$stage/changes" || return
	echo "records $(cat -- "$own/added" "$own/removed" "$stage/whole" "$own/hidden" | count)"
	((files)) || return 0
	cut -z -d ' ' -f 8- -- "$stage/files" | sort -z -T "$own" -o "$stage/names" && pack "$bytes" "$files"
}

printf '%s\n' "seen $seen" "codec $codec" "stage $stage"
if [[ $UNHEARD ]]; then
	report_aside
elif [[ $LISTING ]]; then
	rm -f -- "$own/aside"
fi
if [[ -f $own/half ]]; then
	echo half 1
elif [[ $seen == "$UNLESS_SEEN" ]]; then
	echo current 1
	exit 0
fi
[[ $URGENT ]] || renice -n 10 -p "$BASHPID" &>/dev/null
# What an earlier attempt staged is of no more use, and takes room.
[[ -f $own/staged ]] && read -r earlier <"$own/staged" && rm -rf -- "$STAGING/sandmeter-workspace-${earlier##*/}" "$own/staged"
for file in "$own"/*.list; do
	[[ $file == "$own/$base.list" || $file == "$own/birth.list" ]] || rm -f -- "$file"
done

[[ $ASK_QUIET ]] && report_quiet
list_home "$ATTEMPT"
report_unreadable
differences || fail "could not write to $own; the disk may be full"
if [[ -s $own/added || -s $own/removed || $LISTING ]]; then
	echo "$ATTEMPT" >"$own/staged" && mkdir -- "$stage" || fail "could not write to $STAGING"
fi
if [[ ! -s $own/added && ! -s $own/removed ]]; then
	set_base "$ATTEMPT" "$seen"
elif ! stage_changes; then
	rm -rf -- "$stage"
	fail "could not pack the changed files, which takes GNU tar and room in $STAGING"
fi
if [[ $LISTING ]]; then
	compress <"$own/$ATTEMPT.list" >"$stage/listing" || fail "could not write to $STAGING; the disk may be full"
fi
