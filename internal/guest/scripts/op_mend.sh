# This runs as root, for a home that its owner cannot put back.
need_home
answer d
