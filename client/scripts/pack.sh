# shellcheck shell=bash
# Packs a folder into an archive, to be downloaded. It exits 66 if there is no such folder.
PATH=/usr/bin:/bin
unset TAR_OPTIONS GZIP CDPATH
set +e
[[ -e $2 ]] || { echo 'there is no such folder' >&2; exit 66; }
mkdir -p "${1%/*}" || exit
(cd "$2" || exit 2; tar -cf - --exclude='.sandmeter-copy-*' .) | gzip -1 >"$1"
case ${PIPESTATUS[*]} in
'0 0') ;;
# From GNU tar, 1 means only that a file changed while it was read.
'1 0') [[ $(tar --version) == *GNU* ]] ;;
*) exit 1 ;;
esac
