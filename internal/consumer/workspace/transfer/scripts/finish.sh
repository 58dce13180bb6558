# shellcheck shell=bash disable=SC2154
# Ends an attempt that restored nothing. If its listing was stored, base.sh has made that the base.

rm -rf -- "$stage"
