package transfer

import (
	"context"
	"crypto/sha256"
	"fmt"
	"io"
	"strings"

	"golang.org/x/sync/errgroup"

	"github.com/sandmeter/sandmeter/internal/providers"
)

const (
	// partSize is small enough to hold in memory, and so to send again.
	partSize    = 8 << 20
	partWorkers = 2
)

// parts uploads streams of unknown length, as files of a size that the provider takes.
type parts struct {
	job     *Job
	files   providers.FileStreamer
	ctx     context.Context
	workers *errgroup.Group
	size    int
	spare   chan []byte

	stream string
	count  int
	buffer []byte
	// sums is input for sha256sum --check.
	sums strings.Builder
}

// newParts also gives a context that ends when an upload fails.
func (j *Job) newParts(ctx context.Context) (*parts, context.Context, error) {
	files, err := j.files()
	if err != nil {
		return nil, ctx, err
	}
	p := &parts{job: j, files: files, size: int(min(files.MaxWrite(), partSize)), spare: make(chan []byte, partWorkers+1)}
	p.workers, p.ctx = errgroup.WithContext(ctx)
	p.workers.SetLimit(partWorkers)
	return p, p.ctx, nil
}

// send begins to upload what write writes. Joined in the order of their names, the parts are the stream.
func (p *parts) send(stream string, write func(io.Writer) error) error {
	p.stream, p.count = stream, 0
	if err := write(p); err != nil {
		return err
	}
	p.flush()
	return nil
}

func (p *parts) Write(data []byte) (int, error) {
	for rest := data; len(rest) > 0; {
		if len(p.buffer) == p.size {
			p.flush()
		}
		n := min(len(rest), p.size-len(p.buffer))
		if len(p.buffer)+n > max(cap(p.buffer), 1<<20) {
			p.buffer = append(make([]byte, 0, p.size), p.buffer...)
		}
		p.buffer, rest = append(p.buffer, rest[:n]...), rest[n:]
	}
	return len(data), p.ctx.Err()
}

func (p *parts) flush() {
	name, content := fmt.Sprintf("%s-%06d", p.stream, p.count), p.buffer
	p.count++
	fmt.Fprintf(&p.sums, "%x  %s\n", sha256.Sum256(content), name)
	p.workers.Go(func() error {
		defer func() { p.spare <- content[:0] }()
		return p.job.upload(p.ctx, p.files, name, content)
	})
	select {
	case p.buffer = <-p.spare:
	default:
		p.buffer = nil
	}
}

// wait ends the uploads, and gives the parts' digests.
func (p *parts) wait() (sums string, err error) {
	return strings.TrimSuffix(p.sums.String(), "\n"), p.workers.Wait()
}
