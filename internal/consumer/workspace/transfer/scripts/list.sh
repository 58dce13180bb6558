# shellcheck shell=bash disable=SC2154
# Listing home, less what is ignored.

# glob_to_regex GLOB sets regex. As in .gitignore, only ** crosses a slash.
glob_to_regex() {
	local rest=$1 class='^\[[!^]?[[:alnum:]_.-]+\]'
	regex=''
	while [[ $rest ]]; do
		if [[ $rest =~ $class ]]; then
			regex+=${BASH_REMATCH[0]/[!]/^} rest=${rest:${#BASH_REMATCH[0]}}
			continue
		fi
		case $rest in
		'**/'*) regex+='(.*/)?' rest=${rest:2} ;;
		'**'*) regex+='.*' rest=${rest:1} ;;
		'*'*) regex+='[^/]*' ;;
		'?'*) regex+='[^/]' ;;
		[].[\\+^\$\(\){}\|]*) regex+=\\${rest:0:1} ;;
		*) regex+=${rest:0:1} ;;
		esac
		rest=${rest:1}
	done
}

# read_ignore_file sets ignored to a test for find, in which the last line that matches decides.
read_ignore_file() {
	local line test negated lines=0
	ignored=(-false)
	[[ -f .sandmeterignore && -r .sandmeterignore ]] || return 0
	while read -r line || [[ $line ]]; do
		line=${line%$'\r'} test=() negated=''
		[[ $line && $line != '#'* ]] || continue
		((++lines <= 1000 && ${#line} <= 1024)) || fail ".sandmeterignore has over 1,000 patterns, or one of over 1,024 bytes"
		[[ $line == '!'* ]] && negated=1 line=${line:1}
		[[ $line == \~/* || $line == ./* ]] && line=${line:1}
		[[ $line == */ ]] && test=(-type d) line=${line%/}
		if [[ $line == */* ]]; then
			glob_to_regex "${line#/}"
			test+=(-regex "\\./$regex")
		else
			test+=(-name "$line")
		fi
		if [[ $negated ]]; then
			ignored=('(' "${ignored[@]}" ')' '!' '(' "${test[@]}" ')')
		else
			ignored+=(-o "${test[@]}")
		fi
	done <.sandmeterignore
}

# list_home LISTING also writes the paths that are ignored or cannot be read to $own/hidden,
# and the latter with their times to $own/unreadable.
list_home() {
	local draft='.*/\.sandmeter-([a-z2-7]{26}|(upload|download)-[[:alnum:]-]{26,36})'
	local ours=(-path ./.cache -o -path ./.sandmeter -o -path './.sandmeter.unusable-*' -o -name '.sandmeter-*' -regex "$draft")
	local folder status too_long
	# find reaches a path of any length. No other tool can name one of 4,096 bytes, and a conflict adds to a name.
	printf -v too_long '%4000s*' ''
	local unreadable=(-type d '(' ! -readable -o ! -executable ')' -o -type f ! -readable -o -path "${too_long// /?}")
	for folder in "$SPOOL" "$STAGING"; do
		[[ $folder == "$HOME"/* ]] && ours+=(-o -samefile "$folder")
	done
	read_ignore_file
	find . -ignore_readdir_race -mindepth 1 -regextype posix-extended '(' "${ours[@]}" ')' -prune \
		-o '(' '(' "${ignored[@]}" ')' -o '(' "${unreadable[@]}" ')' -fprintf "$own/unreadable" '%T@ %p\0' ')' \
		-prune -fprintf "$own/hidden" 'H%p\0' \
		-o "${describe[@]}" 2>"$own/errors" | sort -z -S 32M -T "$own" -o "$own/$1.list"
	status=("${PIPESTATUS[@]}")
	# A listing with a hole in it would delete files. Only a path that vanished meanwhile is harmless.
	if ((status[0] > 1 || status[1])) || { ((status[0])) && [[ ! -s $own/errors ]]; } || grep -qv 'No such file or directory$' -- "$own/errors"; then
		rm -f -- "$own/$1.list"
		fail "could not list home, which takes GNU find and room on the disk: $(sed 's/.*: //;q' -- "$own/errors")"
	fi
}
