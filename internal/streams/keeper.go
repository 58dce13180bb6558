package streams

import (
	"context"
	"errors"
	"fmt"
	"time"

	"github.com/nats-io/nats.go/jetstream"

	"github.com/sandmeter/sandmeter/internal/ops"
)

// deletionTime lets NATS finish deleting a stream before we make it again. One
// made meanwhile can take over the old one's files, lose them, and store nothing.
const deletionTime = 2 * time.Second

var (
	// ErrFull means that a stream, or the store that holds them all, refuses new messages.
	ErrFull = errors.New("is full")
	// ErrDeleted means that a stream has just gone, and that a later call will make it again.
	ErrDeleted = errors.New("was deleted")
)

// Keeper keeps streams in being. One that exists is left exactly as its operator
// tuned it. A Keeper is for one goroutine.
type Keeper struct {
	js       jetstream.JetStream
	replicas int
	configs  []jetstream.StreamConfig
	// commandStore is COMMAND_STORE_BYTES.
	commandStore ops.Size
	// missed has each stream that has existed: when it was found gone, or zero while it is there.
	missed map[string]time.Time
}

// NewKeeper makes no call to NATS.
func NewKeeper(js jetstream.JetStream, replicas int, configs ...jetstream.StreamConfig) *Keeper {
	return &Keeper{js: js, replicas: max(replicas, 1), configs: configs, commandStore: DefaultCommandStore, missed: map[string]time.Time{}}
}

// Within sizes the streams that k creates for a COMMAND_STORE_BYTES other than the default.
func (k *Keeper) Within(commandStore ops.Size) *Keeper {
	k.commandStore = commandStore
	return k
}

// Ensure is [Keeper.Ensure] for a caller that looks only once.
func Ensure(ctx context.Context, js jetstream.JetStream, replicas int, configs ...jetstream.StreamConfig) error {
	return NewKeeper(js, replicas, configs...).Ensure(ctx)
}

// Ensure creates those of the streams that are missing, in order.
func (k *Keeper) Ensure(ctx context.Context) error {
	_, err := k.ensure(ctx)
	return err
}

// Check is [Keeper.Ensure], and then says which stream is too full to take another message, if any.
func (k *Keeper) Check(ctx context.Context) error {
	infos, err := k.ensure(ctx)
	if err != nil {
		return err
	}
	var full []error
	for _, info := range infos {
		const typicalMessage = 512
		limits, state := info.Config, info.State
		if limits.Discard == jetstream.DiscardNew && (limits.MaxMsgs > 0 && int64(state.Msgs) >= limits.MaxMsgs ||
			limits.MaxBytes > 0 && int64(state.Bytes)+typicalMessage > limits.MaxBytes) {
			full = append(full, fmt.Errorf("stream %s %w; raise its limits", limits.Name, ErrFull))
		}
	}
	return errors.Join(full...)
}

// ensure describes the streams that were there already.
func (k *Keeper) ensure(ctx context.Context) (infos []*jetstream.StreamInfo, err error) {
	if err := CheckVersion(k.js.Conn().ConnectedServerVersion()); err != nil {
		return nil, err
	}
	var missing []jetstream.StreamConfig
	var deleted error
	for _, cfg := range k.configs {
		switch stream, err := k.js.Stream(ctx, cfg.Name); {
		case err == nil:
			k.missed[cfg.Name] = time.Time{}
			infos = append(infos, stream.CachedInfo())
		case !errors.Is(err, jetstream.ErrStreamNotFound):
			return nil, fmt.Errorf("set up stream %s: %w", cfg.Name, err)
		case k.justDeleted(cfg.Name):
			deleted = fmt.Errorf("stream %s %w; making it again", cfg.Name, ErrDeleted)
		default:
			missing = append(missing, cfg)
		}
	}
	if deleted != nil {
		return nil, deleted
	}
	for _, cfg := range missing {
		if err := k.create(ctx, cfg); err != nil {
			return nil, fmt.Errorf("set up stream %s: %w", cfg.Name, err)
		}
		k.missed[cfg.Name] = time.Time{}
	}
	return infos, nil
}

// justDeleted notes that a stream is missing, and reports whether NATS may still be deleting it.
func (k *Keeper) justDeleted(name string) bool {
	since, existed := k.missed[name]
	if existed && since.IsZero() {
		k.missed[name] = time.Now()
		return true
	}
	return existed && time.Since(since) < deletionTime
}

func (k *Keeper) create(ctx context.Context, cfg jetstream.StreamConfig) error {
	cfg.Storage, cfg.Replicas = jetstream.FileStorage, k.replicas
	// Any replica may answer a direct read, and one that lags would answer with the past.
	cfg.AllowDirect = cfg.Replicas == 1
	cfg.Metadata = map[string]string{"sandmeter.format": formatVersion}
	limits, err := account(ctx, k.js, k.replicas)
	if err != nil {
		return err
	}
	if cfg.MaxBytes == 0 && (cfg.Discard == jetstream.DiscardOld || limits.Limits.MaxBytesRequired) {
		cfg.MaxBytes = part(cfg.Name, commandStore(k.commandStore, limits, k.replicas))
		if most := limits.Limits.StoreMaxStreamBytes; most > 0 {
			cfg.MaxBytes = min(cfg.MaxBytes, most)
		}
	}
	switch _, err := k.js.CreateStream(ctx, cfg); {
	case errors.Is(err, jetstream.ErrStreamNameAlreadyInUse):
		return nil
	case hasCode(err, codeNoRoomToReserve):
		return fmt.Errorf("NATS cannot set %s aside for it; lower COMMAND_STORE_BYTES, or give NATS a larger store: %w", ops.Size(cfg.MaxBytes).About(), err)
	default:
		return err
	}
}
