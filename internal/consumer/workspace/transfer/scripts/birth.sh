# shellcheck shell=bash disable=SC2154
# Notes the files of a sandbox that nobody has used: they are its template's, and do not travel.

[[ -s $own/birth ]] && exit 0
list_home birth
sort -z -o "$own/birth.unreadable" -- "$own/unreadable"
identify birth >"$own/birth"
