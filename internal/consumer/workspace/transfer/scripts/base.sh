# shellcheck shell=bash disable=SC2034,SC2154
# The start of every workspace script: the lock, the listing, and the base.
#
# A listing has one NUL-ended record for each path in home, sorted as bytes:
#   CTIME INODE KIND SIZE MODE MTIME LINKS PATH[//TARGET]
# The base is the listing that this sandbox last had in common with the
# checkpoint. The file "base" names it, and is replaced in one step.

export LC_ALL=C
unset TAR_OPTIONS GZIP ZSTD_CLEVEL POSIXLY_CORRECT
set -o pipefail
shopt -s nullglob
umask 077
own=$SPOOL/.workspace
stage=$STAGING/sandmeter-workspace-$ATTEMPT
read -r boot </proc/sys/kernel/random/boot_id

fail() {
	echo "sandmeter: $*" >&2
	exit 1
}

# A folder's record leaves out what changes without the folder itself changing.
describe=(
	'(' -type f -printf '%C@ %i f %s %m %T@ %n %p\0'
	-o -type d -printf '0 0 d 0 %m %T@ 0 %p\0'
	-o -type l -printf '0 0 l 0 0 %T@ 0 %p//%l\0'
	-o -type p -printf '0 0 p 0 %m %T@ 0 %p\0' ')'
)

# describe_paths lists those of the paths on standard input that exist.
describe_paths() {
	# shellcheck disable=SC2016
	xargs -0r -n 2000 bash -c 'find "${@:$1+2}" -maxdepth 0 "${@:2:$1}" 2>/dev/null; (($? < 2))' _ "${#describe[@]}" "${describe[@]}" | sort -z
}

paths_of() { cut -z -d ' ' -f 8- | sed -z 's|//.*||'; }

# describe_touched FILE is describe_paths, less the paths that lead through a link: those are other names for files elsewhere.
describe_touched() {
	local path above
	local -A links=()
	while IFS= read -r -d '' path; do
		links[$path]=1
	done < <(sed -z 's|/[^/]*$||' -- "$1" | sort -z -u -T "$own" | describe_paths | sed -z -n '/^0 0 l /p' | paths_of)
	if ((${#links[@]} == 0)); then
		describe_paths <"$1"
		return
	fi
	while IFS= read -r -d '' path; do
		above=$path
		while [[ $above == */* ]]; do
			above=${above%/*}
			[[ ${links[$above]} ]] && break
		done
		[[ ${links[$above]} ]] || printf '%s\0' "$path"
	done <"$1" | describe_paths
}

# identify LISTING prints what changes when the disk is copied file by file.
identify() { stat -c '%i:%.9Z' -- "$own/$1.list"; }

# set_base LISTING SEEN
set_base() {
	local file
	echo "1 $LINEAGE $2 $1 $(identify "$1")" >"$own/base.new" && mv -f -- "$own/base.new" "$own/base" || fail "could not write to $own"
	for file in "$own"/*.list; do
		[[ $file == "$own/$1.list" || $file == "$own/birth.list" ]] || rm -f -- "$file"
	done
	read_base
}

# read_base sets seen, base and identity. Without a base, nothing counts as seen and nothing as deleted.
read_base() {
	local format lineage
	[[ -f $own/base ]] && read -r format lineage seen base identity <"$own/base"
	[[ $format == 1 && $lineage == "$LINEAGE" && -f $own/$base.list ]] && return
	seen=none base=birth identity=''
	[[ -f $own/birth.list ]] || : >"$own/birth.list"
	[[ -f $own/birth ]] && read -r identity <"$own/birth"
	rm -f -- "$own/base" "$own/touched" "$own/half"
}

# absorb_restore SEEN takes what a restore has written into the base, so that it is not mistaken for the user's work.
absorb_restore() {
	local next=$base-restored
	{ comm -z -23 -- "$own/$base.list" "$own/replaced" && describe_touched "$own/touched"; } | sort -z -u -o "$own/$next.list" || fail "could not write to $own"
	set_base "$next" "$1"
	rm -f -- "$own/touched" "$own/replaced"
}

# report_aside names the versions that were set aside. They are kept in a file, since the consumer may die before it hears.
report_aside() {
	[[ -f $own/aside ]] && head -c 100000 -- "$own/aside"
	echo
}

# drop_unflushed_base distrusts a base if the machine went down within a minute of a restore.
# Files that never reached the disk would otherwise count as deleted.
drop_unflushed_base() {
	local was when
	[[ -f $own/unflushed ]] || return 0
	read -r was when <"$own/unflushed"
	if [[ $was != "$boot" ]]; then
		rm -f -- "$own/unflushed" "$own/base"
	elif ((EPOCHSECONDS - when > 60)); then
		rm -f -- "$own/unflushed"
	fi
}

for tool in comm cut find flock grep gzip paste sed sha256sum sort split tar uniq xargs; do
	hash "$tool" 2>/dev/null || fail "the sandbox's image has no $tool, which checkpoints need"
done
codec=gzip
hash zstd 2>/dev/null && codec=zstd
mkdir -p -- "$own" && exec 9>>"$own/lock" && flock -w 600 9 || fail "could not lock $own"
drop_unflushed_base
read_base
# The consumer may have stored a checkpoint and died before it could say so.
[[ $STORED && $STORED != "$base" && -f $own/$STORED.list ]] && set_base "$STORED" "$STORED_SEEN"
[[ -f $own/touched ]] && absorb_restore "$seen"
