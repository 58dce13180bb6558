package transfer

import (
	"context"
	"errors"
	"fmt"
	"io"
	"time"
)

// stallTimeout is how long a transfer may move nothing. One that keeps moving may take as long as it needs.
const stallTimeout = 30 * time.Second

// progressWatch ends a transfer that has stalled.
type progressWatch struct {
	ctx     context.Context
	cancel  context.CancelCauseFunc
	timer   *time.Timer
	stalled error
}

func watchProgress(ctx context.Context, peer string) (context.Context, *progressWatch) {
	w := &progressWatch{stalled: fmt.Errorf("a transfer with %s moved nothing for %s", peer, stallTimeout)}
	w.ctx, w.cancel = context.WithCancelCause(ctx)
	w.timer = time.AfterFunc(stallTimeout, func() { w.cancel(w.stalled) })
	return w.ctx, w
}

func (w *progressWatch) stop() {
	w.timer.Stop()
	w.cancel(nil)
}

// explain replaces the error of a transfer that was ended for stalling.
func (w *progressWatch) explain(err error) error {
	if err != nil && errors.Is(context.Cause(w.ctx), w.stalled) {
		return w.stalled
	}
	return err
}

func (w *progressWatch) reader(r io.Reader) io.Reader {
	return progressReader{source: r, timer: w.timer}
}

type progressReader struct {
	source io.Reader
	timer  *time.Timer
}

func (r progressReader) Read(p []byte) (int, error) {
	r.timer.Reset(stallTimeout)
	return r.source.Read(p)
}
