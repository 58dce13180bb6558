package providers

import "context"

// These abilities are optional. A caller finds one by a type assertion on its [Provider].

// Restarter can reboot a running sandbox on its own disk, under the same ID.
type Restarter interface {
	// Restart ends every process, and returns once the reboot has begun; WaitReady tells when it is done.
	Restart(ctx context.Context, id string) error
}
