package cli

import (
	"fmt"
	"io"
	"os"
	"time"

	"github.com/dustin/go-humanize"
	"golang.org/x/term"
)

// progress shows how far a copy has come, once it has taken a second. On a terminal
// it rewrites one line, and elsewhere it adds one every few seconds.
type progress struct {
	w        io.Writer
	terminal bool
	now      func() time.Time
	what     string

	began, next time.Time
	shown       bool
}

func newProgress(what string) *progress {
	now := time.Now()
	return &progress{w: os.Stderr, terminal: term.IsTerminal(int(os.Stderr.Fd())), now: time.Now, what: what, began: now, next: now.Add(time.Second)}
}

func (p *progress) show(done, total int64) {
	now := p.now()
	if now.Before(p.next) || total == 0 {
		return
	}
	rate := float64(done) / now.Sub(p.began).Seconds()
	line := fmt.Sprintf("sandmeter: %s: %s of %s (%d%%), %s/s", p.what, size(done), size(total), 100*done/total, size(int64(rate)))
	if p.terminal {
		p.next, p.shown = now.Add(200*time.Millisecond), true
		fmt.Fprint(p.w, "\r", line, "\x1b[K")
	} else {
		p.next = now.Add(5 * time.Second)
		fmt.Fprintln(p.w, line)
	}
}

// clear leaves the terminal's line empty for whatever comes next.
func (p *progress) clear() {
	if p.shown {
		fmt.Fprint(p.w, "\r\x1b[K")
	}
}

// reader shows the progress of reading r.
func (p *progress) reader(r io.Reader, total int64) io.Reader {
	return &progressReader{r: r, bar: p, total: total}
}

type progressReader struct {
	r           io.Reader
	bar         *progress
	done, total int64
}

func (r *progressReader) Read(p []byte) (int, error) {
	n, err := r.r.Read(p)
	r.done += int64(n)
	r.bar.show(r.done, r.total)
	return n, err
}

func size(bytes int64) string { return humanize.IBytes(uint64(bytes)) }
