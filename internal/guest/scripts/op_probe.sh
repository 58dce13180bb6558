tools=(bash cargo curl docker gcc git go java jq make node npm perl php python3 rg ruby rustc uv)
read -r -a wanted <<<"$SMGUEST_TOOLS"
# Of the second kind we use options that BusyBox's and Toybox's lack.
any_kind=(bash cat mkdir readlink rm timeout)
full_kind=(base64 chmod chown dd mv realpath setsid stat touch)

check_installed() {
	local tool missing=()
	((BASH_VERSINFO[0] * 100 + BASH_VERSINFO[1] >= 404)) || missing+=(old_bash)
	[[ -r /proc/self/stat ]] || missing+=(needs_/proc)
	for tool in "${any_kind[@]}" "${full_kind[@]}"; do
		lacks "$tool" && missing+=("$why")
	done
	((${#missing[@]} == 0)) || answer r "${missing[@]}"
}

# check_kinds asks the tools what they are, unless none has changed since it last did.
check_kinds() {
	local tool key known paths=() missing=()
	read -r known <"$state/image"
	for tool in "${full_kind[@]}"; do paths+=("${BASH_CMDS[$tool]}"); done
	# Alpine swaps coreutils for BusyBox by pointing the same links at another file.
	key=$(stat -L -c %i.%Z -- "${paths[@]}") && key=${key//$'\n'/:} && [[ $key && $key == "$known" ]] && return
	for tool in "${full_kind[@]}"; do
		[[ $("$tool" --version) =~ coreutils|util-linux ]] || missing+=("partial_$tool")
	done
	((${#missing[@]} == 0)) || answer r "${missing[@]}"
	echo "$key" >"$state/image"
}

# The file appears whole and is never changed, even if two probes make it at once.
find_epoch() {
	local draft=$claims/epoch-$SMGUEST_NONCE
	read_epoch "$place" && return
	[[ -e $claims/epoch && ! -s $claims/epoch || -d $claims/epoch ]] && rm -rf -- "$claims/epoch"
	echo "$SMGUEST_NONCE" >"$draft" && mv -n -T -- "$draft" "$claims/epoch"
	[[ ! -e $draft ]] || rm -f -- "$draft"
	read_epoch "$place"
}

# ask_path BASH-ARGUMENT... sets login_path. The answer ends in a NUL, since a
# profile may leave its pipe open.
ask_path() {
	IFS= read -r -d '' -t "$SMGUEST_ANSWER_WITHIN" login_path < <(
		exec timeout -s KILL "$SMGUEST_ANSWER_WITHIN" bash "$@" 8>&1 </dev/null >/dev/null
	)
}

find_login_path() {
	local tell='printf "%s\0" "$PATH" >&8'
	ask_path -l -c "$tell" && return
	# A profile that ended the shell is read again, and one that took too long is not.
	(($? == 1)) && ask_path -c "$salvage_profile; $tell" || login_path=$PATH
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
	IFS= read -r -d '' -n 8192 -t "$SMGUEST_ANSWER_WITHIN" text < <(
		timeout -s KILL "$SMGUEST_ANSWER_WITHIN" env PATH="$login_path" "$2" "$flag" 2>&1 </dev/null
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
	mapfile -t paths < <(PATH=$login_path type -P -- "${tools[@]}" "${wanted[@]}")
	names=("${paths[@]##*/}")
	# One that was asked for by name is reported even if it tells no version.
	for i in "${names[@]}"; do
		[[ " $SMGUEST_TOOLS " == *" $i "* ]] && frame t "$i" unknown
	done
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

# sweep removes what no command can still be asked about: the longest timeout
# and the time for which results are kept have both passed.
sweep() {
	local file id old=()
	local -A recent=()
	for file in "$claims"/*.* "$state"/closed/*; do
		id=${file##*/}
		if [[ $file -ot $cutoff ]]; then old+=("$file"); else recent[${id%%.*}]=1; fi
	done
	for file in "$spool"/*; do
		[[ -e $file/stdout && $file -ot $cutoff && ! ${recent[${file##*/}]} ]] && old+=("$file")
	done
	# A spool that is no longer the chosen one goes with its last command.
	[[ $1 != "$place" && $1 == home && ${#recent[@]} == 0 && $claims/epoch -ot $cutoff ]] && old=("$spool")
	for ((id = 0; id < ${#old[@]}; id += 1000)); do
		timeout 2 rm -rf -- "${old[@]:id:1000}"
		(($? == 124)) && return 1
	done
	return 0
}

sweep_hourly() {
	local last each swept=$state/swept cutoff=$state/cutoff
	clock
	read -r last <"$swept"
	[[ $last && $last != *[!0-9]* ]] && ((now >= last && now - last < 3600000)) && return
	echo "$now" >"$swept"
	touch -d '49 hours ago' -- "$cutoff" || return
	# The request that was to read one of these never came.
	for each in "$HOME"/.sandmeter-upload-*; do [[ $each -ot $cutoff ]] && rm -f -- "$each"; done
	for each in "${places[@]}"; do
		use_spool "$each"
		sweep "$each" || { rm -f -- "$swept" && return; }
	done
}

shopt -s nullglob
check_installed
need_home
choose_spool
check_kinds
cd -- "$HOME" || answer r home
find_epoch
root=0 terminal=0
if ((EUID == 0)) || [[ $SMGUEST_WAS_ROOT || ! $SMGUEST_SWITCH ]] || timeout 2 sudo -n true </dev/null >/dev/null; then root=1; fi
[[ -e /dev/ptmx ]] && terminal=1
find_login_path
report_tools
sweep_hourly
hex "$HOME"
answer p "$hex" "$root" "$terminal" "${epoch:-$place-}"
