must_exist() {
	[[ -e $path ]] && return
	absence "$path"
	answer r "$why"
}

must_be_regular() {
	[[ -d $path ]] && answer r isdir
	[[ -f $path ]] || answer r special
}

# refuse_for MESSAGE names the cause in a tool's complaint.
refuse_for() {
	case ${1##*: } in
	*'No space left'* | *'quota exceeded'*) answer r full ;;
	*'too large'* | *'Invalid argument'*) answer r large ;;
	*'Permission denied'* | *'not permitted'* | *'Read-only'*) answer r denied ;;
	*'Not a directory'* | *'File exists'*) answer r parent ;;
	*'name too long'* | *'Too many levels'*) answer r name ;;
	esac
	answer r failed
}

try() {
	local complaint
	complaint=$("$@" 2>&1) || refuse_for "$complaint"
}

answer_size() {
	local size
	size=$(stat -L -c %s -- "$path") || exit 1
	answer d "$size"
}

# put FILE DD-OPERAND...
put() {
	local name
	for name in "${!SMGUEST_DATA_@}"; do printf %s "${!name}"; done | base64 -d | dd of="$1" bs=64K status=none "${@:2}"
}

# replace [MODE] lets a reader see the old content or the new, never a part.
replace() {
	local draft=${path%/*}/.sandmeter-$SMGUEST_NONCE
	put "$draft" conv=excl && { [[ ! $1 ]] || chmod "$1" -- "$draft"; } && mv -fT -- "$draft" "$path" && return
	rm -f -- "$draft" 2>/dev/null
	return 1
}

# replaceable sets mode, and succeeds if a new file in its place would have the
# same names, owner and group as the shell's ">" would leave.
replaceable() {
	local links
	mode=''
	[[ -w ${path%/*}/ ]] || return 1
	[[ -e $path ]] || return 0
	read -r links mode < <(stat -c '%h %a' -- "$path")
	[[ $links == 1 && -O $path && -G $path && ! -g ${path%/*}/ ]]
}

file_write() {
	export -n "${!SMGUEST_DATA_@}" SMGUEST_PROGRAM
	lacks base64 chmod dd mkdir mv realpath stat && answer r "$why"
	[[ $path == */ || $path == */. || $path == */.. ]] && answer r isdir
	if [[ -L $path ]]; then
		IFS= read -r -d '' path < <(realpath -z -m -- "$path") && [[ ! -L $path ]] || answer r name
	fi
	if [[ -e $path ]]; then
		must_be_regular
		[[ -w $path ]] || answer r denied
		[[ ! $SMGUEST_MODE || -O $path || $EUID == 0 ]] || answer r denied
	elif [[ ! -d ${path%/*}/ ]]; then
		try mkdir -p -- "${path%/*}"
	fi
	# A file that is to be private is never readable on the way.
	[[ $SMGUEST_MODE ]] && umask 077
	if [[ $SMGUEST_OFFSET ]]; then
		try put "$path" conv=notrunc oflag=seek_bytes seek="$SMGUEST_OFFSET"
	elif replaceable; then
		try replace "${SMGUEST_MODE:-$mode}"
		answer_size
	else
		try put "$path"
	fi
	[[ ! $SMGUEST_MODE ]] || try chmod "$SMGUEST_MODE" -- "$path"
	answer_size
}

file_read() {
	lacks base64 dd stat && answer r "$why"
	must_exist
	must_be_regular
	exec 3<"$path" || answer r denied
	local size
	size=$(stat -L -c %s -- /dev/fd/3) || exit 1
	# Files under /proc have content but no size.
	if ((SMGUEST_LENGTH && (SMGUEST_OFFSET < size || size == 0 && SMGUEST_OFFSET < 1 << 32))); then
		dd bs=64K iflag=skip_bytes,count_bytes,fullblock skip="$SMGUEST_OFFSET" count="$SMGUEST_LENGTH" status=none <&3 | data_frame o
		[[ ${PIPESTATUS[*]} == '0 0' ]] || answer r failed
	fi
	answer d "$size"
}

# Each batch begins with the folder itself, which shows that stat has worked: its
# exit code cannot, since a file may vanish meanwhile.
file_list() {
	lacks base64 stat && answer r "$why"
	must_exist
	[[ -d $path ]] || answer r notdir
	[[ -r $path ]] && cd -- "$path" || answer r denied
	shopt -s dotglob nullglob
	local names=(*) i
	local more=$((${#names[@]} > SMGUEST_LENGTH))
	names=("${names[@]:0:SMGUEST_LENGTH}")
	for ((i = 0; i == 0 || i < ${#names[@]}; i += 1000)); do
		# "./" keeps a file named "-" from meaning standard input.
		local batch=("${names[@]:i:1000}")
		stat --printf '%f %s %Y %n\0' -- ./ "${batch[@]/#/./}"
		:
	done | data_frame o || exit 1
	answer d "$more"
}

# unlock lets us into every folder of ours under path. Files are left as they
# are, since they may have names elsewhere too.
unlock() {
	local level=("$path") below folder i
	shopt -s dotglob nullglob
	while ((${#level[@]})); do
		for ((i = 0; i < ${#level[@]}; i += 200)); do chmod u+rwx -- "${level[@]:i:200}"; done
		below=()
		for i in "${level[@]}"; do
			for folder in "$i"/*/; do [[ -L ${folder%/} ]] || below+=("${folder%/}"); done
		done
		level=("${below[@]}")
	done
}

# A link is removed, never what it points to.
file_remove() {
	local real home
	lacks chmod realpath rm && answer r "$why"
	while [[ $path == ?*/ ]]; do path=${path%/}; done
	if [[ ! -L $path || $HOME/ == "$path"/* ]]; then
		must_exist
		IFS= read -r -d '' real < <(realpath -z -- "$path") || answer r failed
		IFS= read -r -d '' home < <(realpath -z -- "$HOME") || answer r failed
		[[ $home/ == "${real%/}"/* ]] && answer r protected
		[[ $path == */. || $path == */.. ]] && answer r dots
		path=$real
	fi
	# Otherwise a folder would be emptied, and then stay.
	[[ -w ${path%/*}/ ]] || answer r denied
	if ! rm -rf -- "$path"; then
		[[ -d $path && ! -L $path ]] && unlock
		try rm -rf -- "$path"
	fi
	answer d 0
}

export LC_ALL=C
set -o pipefail
need_home
[[ $SMGUEST_ID ]] && claim_change
locate "$SMGUEST_PATH"
"$SMGUEST_OP"
