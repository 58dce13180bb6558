package workspace

import (
	"errors"
	"fmt"
	"strings"
	"time"

	"github.com/nats-io/nats.go/jetstream"

	"github.com/sandmeter/sandmeter/internal/consumer/workspace/objects"
	"github.com/sandmeter/sandmeter/internal/ops"
)

// StoreNATS is the WORKSPACE_STORE that needs no set-up.
const StoreNATS = "nats"

// Config is the settings of checkpoints.
type Config struct {
	Store     string        `name:"workspace-store" env:"WORKSPACE_STORE" placeholder:"nats|s3://BUCKET/PREFIX" help:"Where users' files are checkpointed, so that they outlive a sandbox. Unset or off, they are not."`
	Interval  time.Duration `name:"checkpoint-interval" env:"CHECKPOINT_INTERVAL" default:"30s" help:"How soon after a change a checkpoint begins."`
	MaxBytes  ops.Size      `name:"workspace-max-bytes" env:"WORKSPACE_MAX_BYTES" default:"2GiB" help:"A larger workspace is not checkpointed."`
	NATSBytes ops.Size      `name:"workspace-nats-bytes" env:"WORKSPACE_NATS_BYTES" default:"4GiB" help:"The cap of the nats store, if it has to be made."`
}

// On reports whether there is a store.
func (c Config) On() bool { return c.Store != "" && c.Store != "off" }

// Check reports every bad setting at once.
func (c Config) Check() error {
	if !c.On() {
		return nil
	}
	_, err := c.Open(nil, 1)
	errs := []error{err}
	if c.Interval < time.Second || c.Interval > 24*time.Hour {
		errs = append(errs, fmt.Errorf("CHECKPOINT_INTERVAL must be 1s to 24h, got %s", c.Interval))
	}
	const largest = 1 << 20 * ops.MiB
	if c.MaxBytes < 1 || c.MaxBytes > largest {
		errs = append(errs, fmt.Errorf("WORKSPACE_MAX_BYTES must be 1 byte to 1TiB, got %s", c.MaxBytes.About()))
	}
	if c.NATSBytes < ops.MiB || c.NATSBytes > largest {
		errs = append(errs, fmt.Errorf("WORKSPACE_NATS_BYTES must be 1MiB to 1TiB, got %s", c.NATSBytes.About()))
	}
	return errors.Join(errs...)
}

// Open gives the store, or nil if there is none. It does no I/O.
func (c Config) Open(js jetstream.JetStream, replicas int) (objects.Store, error) {
	switch {
	case !c.On():
		return nil, nil
	case c.Store == StoreNATS:
		return objects.NewNATS(js, int64(c.NATSBytes), replicas), nil
	case !strings.HasPrefix(c.Store, "s3://") || strings.Contains(c.Store, "@"):
		// The value is not repeated, in case it holds a key.
		return nil, errors.New("WORKSPACE_STORE must be nats, s3://bucket/prefix or off; S3's keys go in AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY")
	}
	store, err := objects.NewS3(c.Store)
	if err != nil {
		return nil, fmt.Errorf("WORKSPACE_STORE: %w", err)
	}
	return store, nil
}
