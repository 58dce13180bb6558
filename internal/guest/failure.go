package guest

import (
	"errors"
	"fmt"

	"github.com/sandmeter/sandmeter/internal/events"
	"github.com/sandmeter/sandmeter/internal/guest/wire"
)

// failure is the error for an answer other than the one hoped for. subject
// names the path that the call was about, for the user.
func (a answer) failure(subject string) error {
	why := ""
	if len(a.fields) > 0 {
		why = a.fields[0]
	}
	switch a.kind {
	case wire.NotStarted:
		return fmt.Errorf("%w: the attempt was called off in the sandbox", ErrNotStarted)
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
		return fmt.Errorf("%w: the command's record under ~/.sandmeter was removed or changed", ErrLost)
	case "output":
		return fmt.Errorf("%w: the command's output under ~/.sandmeter was removed or cut", ErrLost)
	case "supervisor":
		return fmt.Errorf("%w: the command's supervisor was killed, or the sandbox restarted", ErrLost)
	}
	return fmt.Errorf("%w: the command's record under ~/.sandmeter makes no sense", ErrLost)
}

func refusal(why, subject string) *events.Error {
	invalid := func(problem string) *events.Error {
		return events.Errorf(events.CodeInvalidCommand, "%s %s", subject, problem)
	}
	switch why {
	case "missing":
		return events.Errorf(events.CodeNotFound, "%s does not exist in the sandbox", subject)
	case "full":
		return events.Errorf(events.CodeLimitExceeded, "the sandbox's disk is full; free some of it with file_remove")
	case "root":
		return events.Errorf(events.CodeInvalidCommand, "run_as root is not available: this sandbox's account has no sudo without a password")
	case "spool":
		return events.Errorf(events.CodeInvalidCommand, "~/.sandmeter cannot be written in the sandbox; remove it with file_remove")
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
