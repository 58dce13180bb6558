package streams

import (
	"context"
	"errors"
	"fmt"
	"time"

	"github.com/nats-io/nats.go/jetstream"

	"github.com/sandmeter/sandmeter/internal/events"
)

// The KV buckets. Only consumers read them.
const (
	// BucketUsers holds one record for each user, for ever.
	BucketUsers = "SANDBOX_USERS"
	// BucketJournal holds one record for each command.
	BucketJournal = "SANDBOX_JOURNAL"
	// BucketSessions holds closed sessions and the env of open ones.
	BucketSessions = "SANDBOX_SESSIONS"
	// BucketIndex holds label sets, owners of adopted sandboxes, and each provider's switches.
	BucketIndex = "SANDBOX_INDEX"
	// BucketPresence holds one short-lived key for each live consumer.
	BucketPresence = "SANDBOX_PRESENCE"
)

// PresenceTTL is how long a consumer counts as live after it last said so.
const PresenceTTL = 15 * time.Second

// formatVersion is stored with each stream that we create.
const formatVersion = "1"

// Usage is the stream of readings and adjustments: the source of truth for billing.
func Usage() jetstream.StreamConfig {
	return jetstream.StreamConfig{
		Name: events.StreamUsage, Subjects: []string{events.UsagePrefix + ">"},
		Discard: jetstream.DiscardNew, DenyDelete: true, DenyPurge: true,
	}
}

// All is every stream and bucket that a consumer needs.
func All() []jetstream.StreamConfig {
	// A command may run for a day, and its ID stays used for a day more.
	const journalAge = events.MaxTimeout + events.Retention
	return []jetstream.StreamConfig{
		Usage(),
		{
			Name: events.StreamResults, Subjects: []string{events.ResultPrefix + "*"}, MaxAge: events.Retention,
			Discard: jetstream.DiscardNew, MaxMsgsPerSubject: 1, DiscardNewPerSubject: true,
		},
		{Name: events.StreamOutput, Subjects: []string{events.OutputPrefix + "*"}, MaxAge: events.Retention, MaxBytes: 1 << 30},
		{Name: events.StreamDead, Subjects: []string{events.DeadPrefix + ">"}, MaxAge: 30 * 24 * time.Hour},
		bucket(BucketUsers, 0),
		bucket(BucketJournal, journalAge),
		bucket(BucketSessions, journalAge),
		bucket(BucketIndex, 0),
		bucket(BucketPresence, PresenceTTL),
		// Last, so that no command is accepted before its result has somewhere to go.
		{
			Name: events.StreamCommands, Subjects: []string{events.CommandPrefix + ">"},
			Retention: jetstream.WorkQueuePolicy, Discard: jetstream.DiscardNew,
		},
	}
}

// BucketStream is the name of the stream behind a KV bucket.
func BucketStream(bucket string) string { return "KV_" + bucket }

// BucketPrefix is what precedes a key in the subjects of a KV bucket.
func BucketPrefix(bucket string) string { return "$KV." + bucket + "." }

// bucket spells out a KV bucket's stream, because the KV API cannot turn direct reads off.
func bucket(name string, ttl time.Duration) jetstream.StreamConfig {
	return jetstream.StreamConfig{
		Name: BucketStream(name), Subjects: []string{BucketPrefix(name) + ">"}, MaxAge: ttl,
		MaxMsgsPerSubject: 1, Discard: jetstream.DiscardNew, AllowRollup: true, DenyDelete: true,
	}
}

// Ensure creates those of the streams that are missing. One that exists is left
// exactly as its operator tuned it.
func Ensure(ctx context.Context, js jetstream.JetStream, replicas int, configs ...jetstream.StreamConfig) error {
	for _, cfg := range configs {
		_, err := js.Stream(ctx, cfg.Name)
		if errors.Is(err, jetstream.ErrStreamNotFound) {
			cfg.Storage, cfg.Replicas = jetstream.FileStorage, max(replicas, 1)
			// Any replica may answer a direct read, and one that lags would answer with the past.
			cfg.AllowDirect = cfg.Replicas == 1
			cfg.Metadata = map[string]string{"sandmeter.format": formatVersion}
			_, err = js.CreateStream(ctx, cfg)
		}
		if err != nil && !errors.Is(err, jetstream.ErrStreamNameAlreadyInUse) {
			return fmt.Errorf("set up stream %s: %w", cfg.Name, err)
		}
	}
	return nil
}

// ErrFull means that a stream refuses new messages.
var ErrFull = errors.New("is full")

// Check is [Ensure], and then says which stream is too full to take another message, if any.
func Check(ctx context.Context, js jetstream.JetStream, replicas int, configs ...jetstream.StreamConfig) error {
	var full []error
	for _, cfg := range configs {
		stream, err := js.Stream(ctx, cfg.Name)
		if err != nil {
			if err := Ensure(ctx, js, replicas, cfg); err != nil {
				return err
			}
			continue
		}
		const typicalMessage = 512
		limits, state := stream.CachedInfo().Config, stream.CachedInfo().State
		if limits.Discard == jetstream.DiscardNew && (limits.MaxMsgs > 0 && int64(state.Msgs) >= limits.MaxMsgs ||
			limits.MaxBytes > 0 && int64(state.Bytes)+typicalMessage > limits.MaxBytes) {
			full = append(full, fmt.Errorf("stream %s %w; raise its limits", cfg.Name, ErrFull))
		}
	}
	return errors.Join(full...)
}

// IsConflict reports whether a write failed because its expected sequence was not the last.
func IsConflict(err error) bool {
	const wrongLastSequenceReplicated jetstream.ErrorCode = 10164
	api, ok := errors.AsType[*jetstream.APIError](err)
	return ok && (api.ErrorCode == jetstream.JSErrCodeStreamWrongLastSequence || api.ErrorCode == wrongLastSequenceReplicated)
}
