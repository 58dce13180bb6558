package doctor

import (
	"fmt"
	"io"
	"net/url"
	"slices"
	"strings"

	"github.com/jackc/pgx/v5/pgconn"
)

type status string

const (
	passed  status = "ok"
	warned  status = "warn"
	failed  status = "FAIL"
	skipped status = "skip"
	// A live visit's answers are neither good nor bad.
	seen   status = "seen"
	unseen status = "?"
)

// line is one finding. A failure or a warning has a remedy.
type line struct {
	status               status
	name, detail, remedy string
}

type printer struct {
	w       io.Writer
	secrets []string
	width   int
	counts  map[status]int
}

func (p *printer) print(lines ...line) {
	if p.counts == nil {
		p.counts = map[status]int{}
	}
	width := max(p.width, len("consumers"))
	indent := "\n" + strings.Repeat(" ", len("FAIL  ")+width+2)
	for _, l := range lines {
		p.counts[l.status]++
		text := l.detail
		// Only what went wrong quotes other programs. Hiding a password such as "postgres" elsewhere would give it away.
		if l.status == failed || l.status == unseen || l.status == warned {
			for _, secret := range p.secrets {
				text = strings.ReplaceAll(text, secret, "***")
			}
		}
		if l.remedy != "" {
			text += "\nTo mend: " + l.remedy
		}
		fmt.Fprintln(p.w, strings.TrimRight(fmt.Sprintf("%-4s  %-*s  %s", l.status, width, l.name, strings.ReplaceAll(text, "\n", indent)), " "))
	}
}

func (p *printer) summarize() {
	parts := []string{fmt.Sprint(p.counts[passed], " passed"), fmt.Sprint(p.counts[failed], " failed")}
	if n := p.counts[warned]; n > 0 {
		parts = append(parts, fmt.Sprint(n, " with a warning"))
	}
	if n := p.counts[skipped]; n > 0 {
		parts = append(parts, fmt.Sprint(n, " skipped"))
	}
	fmt.Fprintf(p.w, "\n%s.\n", strings.Join(parts, ", "))
}

// secretsOf gives the longest first, since one may hold another.
func secretsOf(cfg Config) []string {
	c := cfg.Consumer
	secrets := []string{c.Rollout.APIKey, c.Rollout.SecretKey}
	for _, provider := range c.All() {
		secrets = append(secrets, provider.Describe().Key)
	}
	for server := range strings.SplitSeq(c.NATS.URL, ",") {
		if u, err := url.Parse(strings.TrimSpace(server)); err == nil && u.User != nil {
			password, hasPassword := u.User.Password()
			if !hasPassword {
				password = u.User.Username() // a token
			}
			secrets = append(secrets, password)
		}
	}
	if db, err := pgconn.ParseConfig(cfg.DatabaseURL); err == nil {
		secrets = append(secrets, db.Password)
	}
	for i := range secrets {
		secrets[i] = strings.TrimSpace(secrets[i])
	}
	// Hiding every "x" would hide the message.
	secrets = slices.DeleteFunc(secrets, func(s string) bool { return len(s) < 4 })
	slices.SortFunc(secrets, func(a, b string) int { return len(b) - len(a) })
	return secrets
}
