# shellcheck shell=bash
# Puts an uploaded draft in a file's place as file_write would: it follows a link, keeps the mode, and spares a read-only file.
PATH=/usr/bin:/bin
draft=$1 size=$3 mode=$4
file=$(readlink -f "$2" && echo .) || { echo 'its link leads nowhere' >&2; exit 1; }
file=${file%?.}
[[ $(stat -c %s "$draft") == "$size" ]] || { echo 'its draft was changed in the sandbox' >&2; exit 1; }
if [[ -e $file ]]; then
	[[ -f $file && -w $file ]] || { echo 'it is not a file that may be written' >&2; exit 1; }
	# A rename would change the owner or the group, or part the file from its other names.
	if [[ $(stat -c '%u %g %h' "$file") != "$(stat -c '%u %g %h' "$draft")" ]]; then
		cat "$draft" >|"$file" && rm -f "$draft" && { [[ ! $mode ]] || chmod "$mode" "$file"; }
		exit
	fi
	mode=${mode:-$(stat -c %a "$file")}
fi
{ [[ ! $mode ]] || chmod "$mode" "$draft"; } && mv -fT "$draft" "$file"
