# shellcheck shell=bash
# Unpacks an uploaded archive into a folder, and removes the archive.
PATH=/usr/bin:/bin
unset TAR_OPTIONS GZIP CDPATH
exec <"$1" || exit
rm -f "$1"
mkdir -p "$2" && cd "$2" && tar -xzpof -
