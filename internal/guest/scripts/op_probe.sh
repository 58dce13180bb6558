tools=(bash cargo curl docker gcc git go java jq make node npm perl php python3 rg ruby rustc uv)

make_epoch() {
	make_folders && echo "$SMGUEST_NONCE" >>"$claims/epoch" && read -r epoch <"$claims/epoch"
}

find_epoch() {
	read -r epoch <"$claims/epoch" && [[ $epoch && -w $claims && -w $spool ]] && return
	[[ ! -e $claims || -w $claims ]] && [[ ! -e $spool || -w $spool ]] && make_epoch && return
	# The owner of a full disk must be let in to clear it.
	epoch=''
	disk_is_full && return
	mv -T -- "$spool" "$spool.unusable-$SMGUEST_NONCE" && make_epoch
}

# Answers end in a NUL, since a profile or a tool may leave its pipe open.
find_login_path() {
	IFS= read -r -d '' -t "$SMGUEST_PATIENCE" login_path < <(
		exec timeout -s KILL "$SMGUEST_PATIENCE" bash -l -c 'printf "%s\0" "$PATH" >&8' 8>&1 </dev/null >/dev/null
	) || login_path=$PATH
}

# ask_version TOOL PATH sets text, and fails if the tool takes too long.
ask_version() {
	local flag=--version
	case $1 in
	go) flag=version && export XDG_CONFIG_HOME=/dev/null GOTOOLCHAIN=local ;;
	java) flag=-version ;;
	npm)
		# It takes longer to start than all the others together.
		text=$(realpath -- "$2") && IFS= read -r -d '' text <"${text%/bin/*}/package.json"
		[[ $text =~ \"version\":\ *\"[^\"]* ]] && text=${BASH_REMATCH[0]} && return
		;;
	esac
	IFS= read -r -d '' -n 8192 -t "$SMGUEST_PATIENCE" text < <(
		timeout -s KILL "$SMGUEST_PATIENCE" env PATH="$login_path" "$2" "$flag" 2>&1 </dev/null
		printf '\n=%s\0' $?
	) && [[ $text != *=137 ]] || return
	[[ $text == *=0 ]] || text=''
}

# report_tool TOOL PATH KEY also remembers a tool that does not work, as ".".
report_tool() {
	local text version=. pattern='[0-9]+(\.[0-9]+)+'
	ask_version "$1" "$2" || return
	[[ $text =~ $pattern ]] && version=${BASH_REMATCH[0]:0:40} && frame t "$1" "$version"
	echo "$version $3" >"$state/tools/$1"
}

report_tools() {
	local version key i names=() paths=() times=() asked=()
	mapfile -t paths < <(PATH=$login_path type -P "${tools[@]}")
	names=("${paths[@]##*/}")
	mapfile -t times < <(stat -L -c %y -- "${paths[@]}")
	[[ -d $state/tools ]] || make_folders "$state/tools"
	for i in "${!names[@]}"; do
		if read -r version key <"$state/tools/${names[i]}" && [[ $key == "${times[i]} ${paths[i]}" && $version != *[!0-9.]* ]]; then
			[[ $version == . ]] || frame t "${names[i]}" "$version"
		else
			report_tool "${names[i]}" "${paths[i]}" "${times[i]} ${paths[i]}" &
			asked+=($!)
		fi
	done
	((${#asked[@]} == 0)) || wait "${asked[@]}"
}

# sweep removes, once an hour, what no command can still be asked about: the
# longest timeout and the time for which results are kept have both passed.
sweep() {
	local last file id old=() cutoff=$state/cutoff
	local -A recent=()
	clock
	read -r last <"$state/swept"
	[[ $last && $last != *[!0-9]* ]] && ((now >= last && now - last < 3600000)) && return
	echo "$now" >"$state/swept"
	touch -d '49 hours ago' -- "$cutoff" || return
	for file in "$claims"/*.* "$state"/closed/*; do
		id=${file##*/}
		if [[ $file -ot $cutoff ]]; then old+=("$file"); else recent[${id%%.*}]=1; fi
	done
	for file in "$spool"/*; do
		[[ $file -ot $cutoff && ! ${recent[${file##*/}]} ]] && old+=("$file")
	done
	for ((id = 0; id < ${#old[@]}; id += 1000)); do
		timeout 2 rm -rf -- "${old[@]:id:1000}"
		(($? == 124)) && rm -f -- "$state/swept" && break
	done
}

shopt -s nullglob
for needed in base64 cat dd mkdir setsid stat timeout; do
	hash "$needed" || answer r "needs_$needed"
done
[[ -r /proc/self/stat ]] || answer r needs_proc
cd -- "$HOME" && find_epoch || answer r spool
root=0 terminal=0
if ((EUID == 0)) || [[ $SMGUEST_WAS_ROOT || ! $SMGUEST_SWITCH ]] || timeout 2 sudo -n true </dev/null >/dev/null; then root=1; fi
[[ -e /dev/ptmx ]] && terminal=1
find_login_path
report_tools
sweep
hex "$HOME"
answer p "$hex" "$root" "$terminal" "${epoch:+$epoch-$boot}"
