# A command's tree is its shell, the members of its session, whatever carries
# its tag in the environment, and the descendants of all those. A terminal's
# also has whatever keeps the terminal open. Nothing else is ever signalled.

declare -A tree=() tree_sids=() tree_tags=() spared=()
tree_since='' tree_signal=TERM tree_terminal=''

# target adds the claim that was last read to what end_tree ends.
target() {
	[[ $claim_boot == "$boot" && $pid == [1-9]* && $pid != 1 && $pid$pid_ticks$sid != *[!0-9]* ]] || return 1
	tree_tags[$tag]=1 spared[$keeper]=$keeper_ticks
	[[ $tree_since && $tree_since -le $pid_ticks ]] || tree_since=$pid_ticks
	[[ $first_signal == hup ]] && tree_signal=HUP
	# A session's number can be given out again once the command is long gone.
	if alive "$pid" "$pid_ticks"; then
		tree[$pid]=$pid_ticks
	elif ! alive "$keeper" "$keeper_ticks" || { [[ $sid == "$pid" ]] && inspect "$pid"; }; then
		return 0
	fi
	((sid > 1)) || return 0
	tree_sids[$sid]=1
	# A terminal shares its session with whatever the provider wraps it in.
	local above=$keeper
	while inspect "$above" && ((p_sid == sid)); do spared[$above]=$p_ticks above=$p_parent; done
	return 0
}

tagged() {
	local entries=() entry
	mapfile -d '' entries <"/proc/$1/environ"
	for entry in "${entries[@]}"; do
		[[ $entry == SANDMETER_TAG=?* && ${tree_tags[${entry#*=}]} ]] && return 0
	done
	return 1
}

holds_terminal() {
	[[ $tree_terminal ]] || return 1
	[[ /proc/$1/fd/0 -ef $tree_terminal || /proc/$1/fd/1 -ef $tree_terminal || /proc/$1/fd/2 -ef $tree_terminal ]]
}

# survey sets members to the tree's living processes, and fails if there is none.
# The shell comes first: if its child died before it, it would go on to its next command.
survey() {
	local p seen=0 grew=1 LC_ALL=C
	local -A parents=() ticks=() found=()
	members=()
	[[ $tree_since ]] || return 1
	for p in /proc/[1-9]*; do
		p=${p#/proc/}
		((++seen % 64)) || beat
		inspect "$p" && ((p_ticks >= tree_since && p != BASHPID && p != 1)) || continue
		[[ ${spared[$p]} == "$p_ticks" ]] && continue
		ticks[$p]=$p_ticks
		if [[ ${tree[$p]} == "$p_ticks" || ${tree_sids[$p_sid]} ]] || tagged "$p" || holds_terminal "$p"; then
			found[$p]=1
			if ((p == p_sid)); then members=("$p" "${members[@]}"); else members+=("$p"); fi
		else
			parents[$p]=$p_parent
		fi
	done
	while ((grew)); do
		grew=0
		for p in "${!parents[@]}"; do
			[[ ! ${found[$p]} && ${found[${parents[$p]}]} ]] && found[$p]=1 members+=("$p") grew=1
		done
	done
	for p in "${members[@]}"; do tree[$p]=${ticks[$p]}; done
	((${#members[@]}))
}

members_live() {
	local p
	for p in "${members[@]}"; do
		inspect "$p" && [[ $p_ticks == "${tree[$p]}" ]] && return 0
	done
	return 1
}

# await_members MILLISECONDS
await_members() {
	clock
	local limit=$((now + $1))
	while members_live && ((now < limit)); do
		nap 0.01
		beat
	done
}

# end_tree [quietly] succeeds once no process of the tree is left. "quietly"
# leaves out the first signal, which somebody else has sent.
end_tree() {
	local round
	survey || return 0
	if [[ ! $1 ]]; then
		kill -TERM "${members[@]}"
		# An interactive shell ignores TERM.
		[[ $tree_signal == HUP ]] && kill -HUP "${members[@]}"
		kill -CONT "${members[@]}"
	fi
	await_members 500
	for ((round = 0; round < 20; round++)); do
		survey || return 0
		kill -KILL "${members[@]}"
		# What the command started through sudo is not ours to signal.
		((round == 2 && EUID != 0)) && sudo -n "$BASH" -c 'kill -KILL "$@"' kill "${members[@]}" </dev/null >/dev/null
		await_members 250
	done
	! survey
}
