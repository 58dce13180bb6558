package ops

import (
	"context"
	"os"
	"os/signal"
	"strings"
	"syscall"
)

// DropEmptyEnv unsets every empty variable. Compose and Kubernetes pass an unset
// one on as empty, which would otherwise be taken over the setting's default.
func DropEmptyEnv() {
	for _, variable := range os.Environ() {
		if name, value, _ := strings.Cut(variable, "="); value == "" {
			_ = os.Unsetenv(name)
		}
	}
}

// UntilSignal gives a context that ends at the first interrupt or SIGTERM. A second one ends the program at once.
func UntilSignal() (context.Context, context.CancelFunc) {
	ctx, stop := signal.NotifyContext(context.Background(), os.Interrupt, syscall.SIGTERM)
	context.AfterFunc(ctx, stop)
	return ctx, stop
}
