# A claim is a file that is only ever appended to, one record a line. Appends
# are atomic, so every race is settled by whose line comes first:
#
#   claim TAG SESSION BOOT PID TICKS | tomb | lost    who may prepare the command
#   run PID TICKS | tomb | refuse WHY                 whether it runs
#   pid PID TICKS SID SIGNAL                          its shell (here the last counts)
#   exit CODE | stop REASON                           how it ends
#   end STATUS CODE MILLISECONDS                      all output is in the spool
#
# TICKS is a process's start time, which tells it from a later one with its pid.
# Descriptor 3 appends to the claim and 4 reads it, so both outlive its removal.

claim=$claims/$SMGUEST_ID.$SMGUEST_ATTEMPT
dir=$spool/$SMGUEST_ID
read -r -a fields </proc/$$/stat
stat_fields=${#fields[@]} own_ticks=${fields[21]} own_sid=${fields[5]}

forget_claim() {
	tag='' gate='' pid='' outcome='' code='' ended='' partial='' followers=0
}

open_claim() {
	forget_claim
	# In this order, a file that another call makes between the two tests passes.
	[[ ! -e $claim || -f $claim ]] || return 1
	exec 3>>"$claim" || [[ -f $claim ]] || return 1
	exec 4<"$claim"
}

record() {
	echo "$*" >&3
}

# enter_claim competes for the claim, and reads who has it.
enter_claim() {
	[[ -d $claims ]] || make_folders
	open_claim && record claim "$SMGUEST_NONCE" "${SMGUEST_SESSION:--}" "$boot" $$ "$own_ticks"
	read_claim
}

# read_claim takes in the records that are new since the last call.
read_claim() {
	local line
	while IFS= read -r -u 4 line; do
		line=$partial$line partial=''
		[[ $line == *[!a-z0-9_\ -]* ]] && line=damaged
		# shellcheck disable=SC2086 # The line is plain words.
		take_record $line
	done
	partial+=$line
}

take_record() {
	case $1,$# in
	claim,6) [[ $tag$gate ]] || tag=$2 session=$3 claim_boot=$4 keeper=$5 keeper_ticks=$6 ;;
	run,3) [[ $gate || ! $tag ]] || gate=run keeper=$2 keeper_ticks=$3 ;;
	refuse,2) [[ $gate ]] || gate=refuse why=$2 ;;
	tomb,1) gate=${gate:-tomb} ;;
	lost,1) [[ $tag$gate ]] || gate=lost ;;
	pid,5) pid=$2 pid_ticks=$3 sid=$4 first_signal=$5 ;;
	exit,2) outcome=${outcome:-exited} code=${code:-$2} ;;
	stop,2) outcome=${outcome:-$2} ;;
	end,4) ended=${ended:-$2,$3,$4} ;;
	follow,1) ((++followers)) ;;
	*) gate=${gate:-lost} ;;
	esac
}

# inspect PID sets p_state, p_parent, p_sid and p_ticks, and fails unless the
# process lives. Fields are counted from the end, since a name may hold spaces.
inspect() {
	local f=() at
	read -r -d '' -a f <"/proc/$1/stat"
	((at = ${#f[@]} - stat_fields, ${#f[@]} > 21)) || return 1
	p_state=${f[at + 2]} p_parent=${f[at + 3]} p_sid=${f[at + 5]} p_ticks=${f[at + 21]}
	[[ $p_state != [ZX] || ${f[at + 19]} -gt 1 ]]
}

# alive PID TICKS
alive() {
	[[ $claim_boot == "$boot" ]] && inspect "$1" && [[ $p_ticks == "$2" ]]
}

# answer_unless_running ends the program if the command did not pass the gate.
answer_unless_running() {
	case $gate in
	tomb) answer n ;;
	lost) answer l claim ;;
	refuse) answer r "$why" ;;
	esac
}

forget_claim
