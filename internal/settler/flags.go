package settler

import (
	"cmp"
	"errors"
	"fmt"
	"os"
	"os/user"
	"slices"
	"strconv"
	"strings"

	"github.com/alecthomas/kong"

	"github.com/sandmeter/sandmeter/internal/events"
)

// verbatim is a flag's value that may begin with a hyphen, as a credit does.
type verbatim string

func (v *verbatim) Decode(ctx *kong.DecodeContext) error {
	token := ctx.Scan.Pop()
	// Another flag here means that the value was forgotten, unless the two were joined by "=".
	if token.IsEOL() || token.Type == kong.UntypedToken && strings.HasPrefix(token.String(), "--") {
		return errors.New("expected a value")
	}
	*v = verbatim(token.String())
	if *v == "" {
		// An unset shell variable must not turn one user's report into everyone's.
		return errors.New("the value is empty")
	}
	return nil
}

// authorFlag is for the verbs that post something.
type authorFlag struct {
	Author verbatim `placeholder:"NAME" help:"Who is recorded as having done it. By default your login name."`
}

func (f authorFlag) author() string {
	if name := cmp.Or(string(f.Author), os.Getenv("USER"), os.Getenv("LOGNAME")); name != "" {
		return name
	}
	if login, err := user.Current(); err == nil {
		return login.Username
	}
	return "uid " + strconv.Itoa(os.Getuid())
}

// Validate is called by kong.
func (f authorFlag) Validate() error {
	if name := f.author(); strings.TrimSpace(name) == "" || !events.ValidUserID(name) {
		return fmt.Errorf("--author must be 1 to %d bytes of text without control characters, got %.40q", events.MaxUserIDBytes, name)
	}
	return nil
}

// given reports whether a setting came from the command line or the environment, and not from its default.
func given(parsed *kong.Context, flag, variable string) bool {
	return os.Getenv(variable) != "" || slices.ContainsFunc(parsed.Path, func(p *kong.Path) bool { return p.Flag != nil && p.Flag.Name == flag })
}

// choice is one of a flag's fixed values, in any letter case.
type choice string

func (c *choice) UnmarshalText(text []byte) error {
	*c = choice(strings.ToLower(string(text)))
	return nil
}

// Validate refuses a verb's flag that is given twice, where the last would win in silence. Kong calls it.
func (cli) Validate(parsed *kong.Context) error {
	var seen []*kong.Flag
	for _, p := range parsed.Path {
		if p.Flag == nil || p.Flag.IsCumulative() || p.Flag.IsBool() || len(p.Flag.Envs) > 0 {
			continue
		}
		if slices.Contains(seen, p.Flag) {
			return fmt.Errorf("--%s is given twice", p.Flag.Name)
		}
		seen = append(seen, p.Flag)
	}
	return nil
}

func parseLabels(pairs []string) (events.Labels, error) {
	labels := events.Labels{}
	for _, pair := range pairs {
		key, value, paired := strings.Cut(pair, "=")
		if !paired || key == "" {
			return nil, fmt.Errorf("--label must be KEY=VALUE, got %q", pair)
		}
		if _, repeated := labels[key]; repeated {
			return nil, fmt.Errorf("--label gives %q twice", key)
		}
		labels[key] = value
	}
	return labels, nil
}
