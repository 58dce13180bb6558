tools='bash cargo curl docker gcc git go java jq make node npm perl php pip3 python3 rg ruby rustc uv'

find_epoch() {
	read -r epoch <"$claims/epoch" && [[ $epoch ]] && return
	make_folders && echo "$SMGUEST_NONCE" >>"$claims/epoch" && read -r epoch <"$claims/epoch" && return
	# The owner of a full disk must be let in to clear it.
	epoch=''
	disk_is_full
}

# A file takes the answer, since a profile may leave a pipe open for ever.
find_login_path() {
	local answer=$state/path.$SMGUEST_NONCE found
	timeout -k 1 5 bash -l -c 'printf %s "$PATH" >"$0"' "$answer" </dev/null &>/dev/null
	IFS= read -r -d '' found <"$answer"
	rm -f -- "$answer"
	login_path=${found:-$PATH}
}

# ask_version TOOL PATH prints the first thing that looks like a version.
ask_version() {
	local text='' flag=--version pattern='[0-9]+(\.[0-9]+)+'
	case $1 in
	go) flag=version && export XDG_CONFIG_HOME=/dev/null GOTOOLCHAIN=local ;;
	java) flag=-version ;;
	# npm takes longer to start than all the others together.
	npm) text=$(realpath -- "$2") && text=$(<"${text%/bin/*}/package.json") && [[ $text =~ \"version\":\ *\"([^\"]*) ]] && text=${BASH_REMATCH[1]} || text='' ;;
	esac
	if [[ ! $text ]]; then
		text=$(timeout -s KILL 4 env PATH="$login_path" "$2" "$flag" 2>&1 </dev/null) || return
	fi
	[[ $text =~ $pattern ]] && echo "${BASH_REMATCH[0]}"
}

# report_tool TOOL PATH KEY
report_tool() {
	local version
	version=$(ask_version "$1" "$2") || return
	frame t "$1" "${version:0:40}"
	echo "${version:0:40} $3" >"$state/tools/$1"
}

report_tools() {
	local tool version key i names=() paths=() times=()
	for tool in $tools; do
		PATH=$login_path hash "$tool" && names+=("$tool")
	done
	mapfile -t paths < <(PATH=$login_path type -P "${names[@]}")
	((${#paths[@]} == ${#names[@]})) || return
	mapfile -t times < <(stat -L -c %y -- "${paths[@]}")
	[[ -d $state/tools ]] || make_folders "$state/tools"
	for i in "${!names[@]}"; do
		if read -r version key <"$state/tools/${names[i]}" && [[ $key == "${times[i]} ${paths[i]}" && $version != *[!0-9.]* ]]; then
			frame t "${names[i]}" "$version"
		else
			report_tool "${names[i]}" "${paths[i]}" "${times[i]} ${paths[i]}" &
		fi
	done
	wait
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
answer p "$hex" "$root" "$terminal" "$epoch"
