package wait

import (
	"context"
	"log/slog"
	"time"

	lru "github.com/hashicorp/golang-lru/v2"
)

// repeatAfter is how long the same failure goes unlogged. An outage fails thousands of requests in the same words.
const repeatAfter = 10 * time.Second

type logKey struct{}

type retryLog struct {
	log *slog.Logger
	// latest is when each failure was last logged.
	latest *lru.Cache[string, time.Time]
}

// WithLog says where the retries made under the returned context are logged. A
// program calls it once. Without it, as in the command-line tools, they are silent.
func WithLog(ctx context.Context, log *slog.Logger) context.Context {
	latest, _ := lru.New[string, time.Time](256) // fails only for a size below 1
	return context.WithValue(ctx, logKey{}, retryLog{log: log, latest: latest})
}

// LogRetry logs a failure that will be tried again, unless ctx has ended or the same one was just logged.
func LogRetry(ctx context.Context, doing string, err error) {
	l, ok := ctx.Value(logKey{}).(retryLog)
	if !ok || ctx.Err() != nil {
		return
	}
	key := doing + ": " + err.Error()
	if at, seen := l.latest.Get(key); seen && time.Since(at) < repeatAfter {
		return
	}
	l.latest.Add(key, time.Now())
	l.log.Warn("failed, and will be tried again", "doing", doing, "error", err)
}
