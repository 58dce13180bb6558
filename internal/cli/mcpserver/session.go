package mcpserver

import (
	"context"
	"fmt"
	"maps"
	"slices"
	"strings"
	"time"

	"github.com/sandmeter/sandmeter/client"
)

const portDescription = `Get a URL at which the user can reach a TCP port in the sandbox, such as a dev server's. First start the server, ` +
	`using exec with background: true. To test it yourself you need no URL: use exec with curl and localhost.`

type portArgs struct {
	Port int `json:"port" jsonschema:"The port that the server listens on, from 1 to 65535."`
}

func (s *Server) port(ctx context.Context, args portArgs) (answer, error) {
	var port *client.Port
	err := s.hold.use(ctx, func(session *client.Session) (err error) {
		port, err = session.Port(ctx, args.Port)
		return err
	})
	if err != nil {
		return nil, err
	}
	var b strings.Builder
	fmt.Fprintf(&b, "url: %s\npublic: %t\n", port.URL, port.Public)
	if !port.ExpiresAt.IsZero() {
		fmt.Fprintf(&b, "expires_at: %s\n", port.ExpiresAt.UTC().Format(time.RFC3339))
	}
	for _, name := range slices.Sorted(maps.Keys(port.Headers)) {
		fmt.Fprintf(&b, "header: %s: %s\n", name, port.Headers[name])
	}
	switch {
	case port.Public:
		b.WriteString("Anybody on the internet can reach this port, so serve nothing secret on it.")
	case len(port.Headers) > 0:
		b.WriteString("Every request needs each header, so a browser alone cannot open it. Give them only to the user.")
	default:
		b.WriteString("Whoever has the URL can reach the port. Give it only to the user.")
	}
	return answer{b.String()}, nil
}

const usageDescription = `Get what the sandbox has cost since this server started, its budget, and the user's total and limit for the month. It costs nothing.`

func (s *Server) usage(ctx context.Context, _ struct{}) (answer, error) {
	cost, err := s.hold.cost(ctx)
	if err != nil {
		return nil, err
	}
	month, err := s.hold.client.Usage(ctx, s.hold.userID)
	if err != nil {
		return nil, err
	}
	return say("cost: %s\nbudget: %s\nuser's total in %s: %s\nuser's monthly limit: %s",
		dollars(&cost.TotalMicros), dollars(s.hold.options.Budget), month.Month, dollars(&month.TotalMicros), dollars(month.LimitMicros)), nil
}

func dollars(amount *client.Micros) string {
	if amount == nil {
		return "none"
	}
	return "$" + amount.USD()
}
