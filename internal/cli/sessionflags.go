package cli

import (
	"cmp"
	"errors"
	"fmt"
	"os"
	"os/user"
	"strings"
	"time"

	"github.com/sandmeter/sandmeter/client"
	"github.com/sandmeter/sandmeter/internal/events"
)

// userFlags are those of every verb that acts for a user.
type userFlags struct {
	User string `group:"Options" short:"u" env:"SANDMETER_USER" placeholder:"ID" help:"Whose sandbox to use, and who is charged. By default your login name."`

	stackFlags
}

func (f userFlags) userID() string {
	if me, err := user.Current(); err == nil {
		return cmp.Or(f.User, me.Username)
	}
	return cmp.Or(f.User, "local")
}

// sessionFlags are those of every verb that opens a session.
type sessionFlags struct {
	userFlags
	Workspace *string  `group:"Options" short:"w" placeholder:"NAME" help:"Which of the user's sets of files to work on. By default the one named default."`
	Provider  string   `group:"Options" short:"p" placeholder:"miosa|e2b" help:"Provider to ask for. By default the rollout decides."`
	Env       []string `group:"Options" short:"e" sep:"none" placeholder:"NAME[=VALUE]" help:"Set a variable, by default to its value here. May be repeated."`
	Budget    string   `group:"Options" placeholder:"USD" help:"End it once it has cost this many dollars, such as 0.05."`
	Label     []string `group:"Options" short:"l" sep:"none" placeholder:"KEY=VALUE" help:"Label the charges in the ledger. May be repeated."`
}

// processFlags are those that run and shell share.
type processFlags struct {
	Cwd     string        `group:"Options" placeholder:"DIR" help:"Folder in the sandbox to start in. By default its home."`
	Timeout time.Duration `group:"Options" placeholder:"DURATION" help:"End it after this long, such as 90s. By default 10m for run and 1h for shell."`
	Root    bool          `group:"Options" help:"Run as the sandbox's root user."`
}

func (f processFlags) runAs() client.RunAs {
	if f.Root {
		return client.AsRoot
	}
	return ""
}

func (f processFlags) check() error {
	if f.Timeout != 0 && (f.Timeout < time.Millisecond || f.Timeout > events.MaxTimeout) {
		return fmt.Errorf("--timeout must be 1ms to 24h, got %s", f.Timeout)
	}
	return nil
}

// options reports every bad flag at once, before anything is started or charged.
func (f sessionFlags) options() (client.SessionOptions, error) {
	o := client.SessionOptions{ID: client.NewID(), Provider: strings.ToLower(f.Provider), Env: client.Env{}, Labels: client.Labels{}}
	var errs []error
	if o.Provider != "" {
		_, err := providerNamed(o.Provider)
		errs = append(errs, err)
	}
	for _, pair := range f.Env {
		name, value, given := strings.Cut(pair, "=")
		if !given {
			if value, given = os.LookupEnv(name); !given {
				errs = append(errs, errors.New("--env needs NAME=VALUE, or the name of a variable that is set here"))
			}
		}
		o.Env[name] = value
	}
	for _, pair := range f.Label {
		key, value, given := strings.Cut(pair, "=")
		if o.Labels[key] = value; !given {
			errs = append(errs, fmt.Errorf("--label needs KEY=VALUE, got %q", pair))
		}
	}
	if f.Budget != "" {
		if budget, err := events.ParseUSD(f.Budget); err == nil && budget > 0 {
			o.Budget = &budget
		} else {
			errs = append(errs, fmt.Errorf("--budget must be dollars above zero with at most six decimals, such as 0.05, got %q", f.Budget))
		}
	}
	if f.Workspace != nil {
		// A script's unset variable must not send its work to the default workspace.
		if o.Workspace = *f.Workspace; o.Workspace == "" {
			errs = append(errs, errors.New("--workspace needs a name"))
		}
	}
	acquire := &events.Acquire{Env: o.Env, Labels: o.Labels, Workspace: o.Workspace}
	acquire.ID, acquire.UserID, acquire.SessionID = o.ID, f.userID(), o.ID
	return o, errors.Join(append(errs, events.Validate(acquire))...)
}
