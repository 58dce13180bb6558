package guest

import (
	"errors"
	"fmt"
	"strings"

	"github.com/sandmeter/sandmeter/internal/events"
	"github.com/sandmeter/sandmeter/internal/guest/wire"
)

// ErrCalledOff is the ErrNotStarted that the sandbox itself vouches for, by a tombstone.
// Any other rests on a provider's word, or on a request that was never sent.
var ErrCalledOff = fmt.Errorf("%w: the attempt was called off in the sandbox", ErrNotStarted)

// failure is the error for an answer other than the one hoped for. subject
// names the path that the call was about, for the user.
func (a answer) failure(subject string) error {
	why := ""
	if len(a.fields) > 0 {
		why = a.fields[0]
	}
	switch a.kind {
	case wire.NotStarted:
		return ErrCalledOff
	case wire.Lost:
		return lost(why)
	case wire.Refused:
		return refusal(why, subject)
	case wire.Survived:
		return errors.New("the kill is not confirmed: a process is left, or the spool cannot be written")
	}
	return wire.ErrDamaged
}

func lost(what string) error {
	switch what {
	case "claim":
		return fmt.Errorf("%w: the command's record in the spool was removed or changed", ErrLost)
	case "output":
		return fmt.Errorf("%w: the command's output in the spool was removed or cut", ErrLost)
	case "change":
		return fmt.Errorf("%w: the program that was changing the files was killed, or the sandbox restarted", ErrLost)
	case "supervisor":
		return fmt.Errorf("%w: the command's supervisor was killed, or the sandbox restarted", ErrLost)
	}
	return fmt.Errorf("%w: the command's record in the spool makes no sense", ErrLost)
}

func refusal(why, subject string) *events.Error {
	invalid := func(problem string) *events.Error {
		return events.Errorf(events.CodeInvalidCommand, "%s %s", subject, problem)
	}
	if tool, ok := strings.CutPrefix(why, "needs_"); ok {
		return events.Errorf(events.CodeInvalidCommand, "the sandbox has no %.20s, which Sandmeter needs; install it again, or terminate the sandbox", tool)
	}
	switch why {
	case "missing":
		return events.Errorf(events.CodeNotFound, "%s does not exist in the sandbox", subject)
	case "full":
		return events.Errorf(events.CodeLimitExceeded, "the sandbox's disk is full; free some of it with file_remove")
	case "root":
		return events.Errorf(events.CodeInvalidCommand, "run_as root is not available: this sandbox's account has no sudo without a password")
	case "spool":
		return events.Errorf(events.CodeInvalidCommand, "the spool cannot be written in the sandbox; acquire the session again, which mends it")
	case "home":
		return events.Errorf(events.CodeInvalidCommand, "the sandbox's home is gone and cannot be made again; terminate the sandbox")
	case "denied":
		return invalid("is out of the sandbox user's reach: permission denied")
	case "isdir":
		return invalid("is a directory, not a file")
	case "notdir":
		return invalid("is not a directory")
	case "special":
		return invalid("is not a regular file")
	case "parent":
		return invalid("lies under something that is not a directory")
	case "name":
		return invalid("has too long a name, or a loop of links")
	case "large":
		return invalid("would be larger than the file system allows; check offset")
	case "dots":
		return invalid("ends in . or .., and is not removed; name the folder itself")
	case "protected":
		return invalid("is the home folder or holds it, and cannot be removed; name something inside it")
	}
	return invalid("was refused by the sandbox's file system")
}

// unfit words a probe's refusal.
func unfit(reasons []string) error {
	var missing, partial, faults []string
	for _, reason := range reasons[:min(len(reasons), 32)] {
		kind, tool, _ := strings.Cut(reason[:min(len(reason), 32)], "_")
		switch kind {
		case "needs":
			missing = append(missing, tool)
		case "partial":
			partial = append(partial, tool)
		case "old":
			faults = append(faults, "its bash is older than 4.4")
		case "home":
			return fmt.Errorf("%w: its home is gone and cannot be made again", ErrUnfit)
		default:
			return fmt.Errorf("%w: no spool can be written in $SANDMETER_SPOOL, /var/tmp or its home", ErrUnfit)
		}
	}
	if len(missing) > 0 {
		faults = append(faults, "it has no "+strings.Join(missing, ", "))
	}
	if len(partial) > 0 {
		faults = append(faults, "it has only a reduced "+strings.Join(partial, ", ")+", such as BusyBox's")
	}
	return fmt.Errorf("%w: %s; its image needs bash, GNU coreutils, util-linux and /proc", ErrUnfit, strings.Join(faults, ", and "))
}
