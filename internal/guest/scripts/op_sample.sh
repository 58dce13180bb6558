# Guest time is already part of user time, so it is left out.
read_cpu() {
	local user nice system waiting io irq soft steal
	read -r _ user nice system waiting io irq soft steal _ </proc/stat || exit 1
	busy=$((user + nice + system + irq + soft + steal))
	ticks=$((busy + waiting + io))
}

need_home
read_cpu
first_busy=$busy first_ticks=$ticks
nap 0.2
read_cpu
while read -r name value _; do
	case $name in
	MemTotal:) memory=$value ;;
	MemAvailable:) available=$value ;;
	esac
done </proc/meminfo
read -r blocks free usable < <(stat -f -c '%b %f %a' -- "$HOME")
[[ $memory && $available && $usable ]] || exit 1
answer m $((busy - first_busy)) $((ticks - first_ticks)) $((memory - available)) "$memory" $((blocks - free)) $((blocks - free + usable))
