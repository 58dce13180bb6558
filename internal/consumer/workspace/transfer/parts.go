package transfer

import (
	"context"
	"crypto/sha256"
	"fmt"
	"hash"
	"io"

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
	buffer []byte
	// counts has the number of parts of each stream, and sums the digest of what sha256sum prints for them all.
	counts map[string]int
	sums   hash.Hash
}

// newParts also gives a context that ends when an upload fails.
func (j *Job) newParts(ctx context.Context) (*parts, context.Context, error) {
	files, err := j.files()
	if err != nil {
		return nil, ctx, err
	}
	p := &parts{
		job: j, files: files, size: int(min(files.MaxWrite(), partSize)), spare: make(chan []byte, partWorkers+1),
		counts: map[string]int{}, sums: sha256.New(),
	}
	p.workers, p.ctx = errgroup.WithContext(ctx)
	p.workers.SetLimit(partWorkers)
	return p, p.ctx, nil
}

// send begins to upload what write writes. Joined in the order of their numbers, the parts are the stream.
func (p *parts) send(stream string, write func(io.Writer) error) error {
	p.stream = stream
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
	name, content := fmt.Sprintf("%s-%06d", p.stream, p.counts[p.stream]), p.buffer
	p.counts[p.stream]++
	fmt.Fprintf(p.sums, "%x  %s\n", sha256.Sum256(content), name)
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

// wait ends the uploads.
func (p *parts) wait() error { return p.workers.Wait() }
