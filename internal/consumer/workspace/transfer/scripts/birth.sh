# shellcheck shell=bash disable=SC2154
# Notes the files of a sandbox that nobody has used: they are its template's, and do not travel.

[[ -s $own/birth ]] && exit 0
list_home birth
identify birth >"$own/birth"
