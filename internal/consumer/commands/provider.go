package commands

import (
	"slices"
	"strings"

	"github.com/sandmeter/sandmeter/internal/events"
)

// decode is [events.DecodeCommand], for which a provider that this program lacks is as invalid as any other bad field.
func (r *Runner) decode(op events.Op, body []byte) (events.Command, events.Origin, error) {
	command, from, invalid := events.DecodeCommand(op, body)
	var named string
	switch c := command.(type) {
	case *events.Acquire:
		named = c.Provider
	case *events.Adopt:
		named = c.Provider
	}
	if named != "" && !slices.Contains(r.Providers, named) {
		return nil, from, events.Errorf(events.CodeInvalidCommand, "provider must be %s, got %.40q", strings.Join(r.Providers, " or "), named)
	}
	return command, from, invalid
}
