package natsd

import (
	"fmt"
	"log/slog"
)

// logger passes the server's log to slog. The server reports a failure to start,
// such as a busy port, only through Fatalf, so the first of those is kept.
type logger struct {
	log   *slog.Logger
	fatal chan<- error
}

func (logger) Noticef(string, ...any) {}
func (logger) Debugf(string, ...any)  {}
func (logger) Tracef(string, ...any)  {}

func (l logger) Warnf(format string, v ...any) {
	l.log.Warn("the NATS server warns", "detail", fmt.Sprintf(format, v...))
}

func (l logger) Errorf(format string, v ...any) {
	l.log.Error("the NATS server reports an error", "detail", fmt.Sprintf(format, v...))
}

func (l logger) Fatalf(format string, v ...any) {
	l.Errorf(format, v...)
	select {
	case l.fatal <- fmt.Errorf(format, v...):
	default:
	}
}
