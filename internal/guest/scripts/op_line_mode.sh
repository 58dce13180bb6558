# This answers 1 if a terminal is gathering its input into lines, as it does
# until its shell has started, and 0 if a program takes each key as it comes.
[[ -e $claim ]] && open_claim && read_claim && [[ $gate == run ]] && alive "$keeper" "$keeper_ticks" &&
	[[ $(stty -a <"/proc/$keeper/fd/0") == *-icanon* ]] && answer d 0
answer d 1
