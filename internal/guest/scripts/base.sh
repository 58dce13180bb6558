# The start of every program: frames, time, the account, the home and the spool.
# Arguments arrive as SMGUEST_* variables, so no text of a user's is ever part
# of a program. Whole-line comments and indentation are removed before sending.

# frame KIND FIELD...
frame() {
	local IFS=,
	printf '@%s:%s;\n' "$SMGUEST_NONCE" "$*" || exit 1
}

# data_frame KIND [BASE64] sends standard input. A frame cut short is never closed.
data_frame() {
	printf '@%s:%s' "$SMGUEST_NONCE" "$1${2-}" && base64 -w 32768 && printf ';\n' || exit 1
}

# answer KIND FIELD... sends the last frame.
answer() {
	frame "$@"
	exit 0
}

# hex TEXT sets hex, for a short field that may hold any byte.
hex() {
	local i byte LC_ALL=C
	hex=''
	for ((i = 0; i < ${#1}; i++)); do
		printf -v byte %02x "'${1:i:1}"
		hex+=${byte: -2}
	done
}

# clock sets now, in milliseconds.
clock() {
	now=${EPOCHREALTIME:-$(date +%s%6N)}
	now=$((${now//[!0-9]/} / 1000))
}

# beat tells the reader that we are alive, and ends us if the reader is not.
beat() {
	clock
	((SMGUEST_BEAT && now - beat_at >= SMGUEST_BEAT)) || return 1
	beat_at=$now
	frame h
}

# nap SECONDS waits on a pipe that nobody writes to, which costs no process.
nap() {
	[[ $idle ]] || exec {idle}<> <(:)
	read -r -t "$1" -u "$idle" _
	return 0
}

# locate PATH sets path.
locate() {
	# shellcheck disable=SC2088 # The tilde is matched, not expanded.
	case $1 in
	/*) path=$1 ;;
	'' | '~') path=$HOME ;;
	'~/'*) path=$HOME/${1:2} ;;
	*) path=$HOME/$1 ;;
	esac
}

# absence PATH sets why to the reason that PATH cannot be seen.
absence() {
	local above=$1
	while [[ $above && ! -e $above ]]; do above=${above%/*}; done
	why=missing
	[[ -d $above && ! -x $above ]] && why=denied
}

# lacks TOOL... sets why if one of them is not installed. It costs no process.
lacks() {
	local tool
	for tool; do
		hash "$tool" || { why=needs_$tool && return 0; }
	done
	return 1
}

disk_is_full() {
	local blocks inodes all
	read -r blocks inodes all < <(stat -f -c '%a %d %c' -- "$spool" "${spool%/*}/")
	((all && inodes < 8 || ${blocks:-99} < 16))
}

# Root's commands use the ordinary account's home, so that there is one spool.
find_home() {
	local ordinary=~user
	# Only root can put back a home that was removed from /home.
	if ((EUID == 0)) && [[ $ordinary == /home/* && ! -e $ordinary ]]; then
		case ${SMGUEST_HOME:-${HOME:-/}} in
		/ | ~root | "$ordinary") mkdir -p -- "$ordinary" && chown user: -- "$ordinary" ;;
		esac
	fi
	if [[ $SMGUEST_HOME ]]; then
		HOME=$SMGUEST_HOME
	elif ((EUID == 0)) && [[ ${HOME:-/} == / || $HOME == ~root ]] && owned_by_user "$ordinary"; then
		HOME=$ordinary
	elif [[ ! $HOME ]]; then
		HOME=~
	fi
	[[ $HOME == / ]] || HOME=${HOME%/}
	export HOME
}

# need_home mends a home that was removed or locked. If that takes root, the
# caller hears of it before anything has been done.
need_home() {
	[[ -d $HOME && -x $HOME ]] && return
	if [[ -d $HOME ]]; then
		chmod u+rwx -- "$HOME"
	else
		mkdir -p -- "$HOME" && { [[ ! $SUDO_UID ]] || chown "$SUDO_UID:$SUDO_GID" -- "$HOME"; }
	fi
	[[ -d $HOME && -x $HOME ]] || answer r home
}

owned_by_user() {
	local ordinary=~user
	[[ $ordinary == /* && -d $1 && $(stat -L -c %U -- "$1") == user ]]
}

# switch_account starts the program again under the account that was asked
# for, where the provider does not choose it. If root cannot be had, it sets
# no_root and carries on.
switch_account() {
	[[ $SMGUEST_SWITCH && ! $SMGUEST_HOME && ! $SMGUEST_ROOT_IF_NEEDED ]] || return 0
	local again='eval "$SMGUEST_PROGRAM"'
	if [[ $SMGUEST_ROOT ]] && ((EUID != 0)); then
		sudo -n true </dev/null &>/dev/null || { no_root=1 && return; }
		export SMGUEST_HOME=$HOME
		# sudo logs its arguments. A terminal's variables hold nothing of the user's.
		[[ $SMGUEST_OP == terminal ]] && exec sudo -n "$BASH" -c "$(declare -p "${!SMGUEST_@}"); $again"
		exec sudo -n "$BASH" -c "eval \"\$(cat)\"; $again" < <(declare -p "${!SMGUEST_@}")
	elif [[ ! $SMGUEST_ROOT ]] && ((EUID == 0)) && owned_by_user "$HOME"; then
		export SMGUEST_HOME=$HOME SMGUEST_WAS_ROOT=1 USER=user LOGNAME=user
		exec setpriv --reuid user --regid "$(id -g user)" --init-groups "$BASH" -c "$again"
	fi
}

# use_spool PLACE sets spool, state and claims. The name under /var/tmp comes
# from the home, which root's commands share with the ordinary account's.
use_spool() {
	local LC_ALL=C name=${HOME:0:200}
	case $1 in
	set) spool=$SMGUEST_SPOOL ;;
	var) spool=/var/tmp/sandmeter${name//[!a-zA-Z0-9]/-} ;;
	*) spool=$HOME/.sandmeter ;;
	esac
	state=$spool/.v1
	claims=$state/claims
}

# make_folders FOLDER... keeps what root makes usable by the home's owner.
make_folders() {
	[[ -d $spool ]] || { mkdir -p -- "$spool" && chmod 700 -- "$spool"; } || return
	mkdir -p -- "$claims" "$@" || return
	((EUID != 0)) || [[ -O $HOME ]] || chown -h --reference="$HOME" -- "$spool" "$state" "$claims" "$@"
	return 0
}

set +euC
# A terminal's shell needs its standard error; nobody reads ours.
[[ $SMGUEST_OP == terminal ]] || exec 2>/dev/null
idle='' no_root='' beat_at=0
# It is copied to a name of ours, since only those pass through sudo.
[[ $SMGUEST_SPOOL || $SANDMETER_SPOOL != /?* ]] || export SMGUEST_SPOOL=${SANDMETER_SPOOL%/}
find_home
switch_account
# These are where a spool may be, the best first.
places=(${SMGUEST_SPOOL:+set} var home)
[[ $SMGUEST_PLACE == set && ! $SMGUEST_SPOOL ]] && SMGUEST_PLACE=var
use_spool "$SMGUEST_PLACE"
read -r boot </proc/sys/kernel/random/boot_id
boot=${boot:-unknown}
