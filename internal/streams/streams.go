package streams

import (
	"errors"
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

// All is every stream and bucket that a consumer needs. The [Keeper] adds their sizes.
func All() []jetstream.StreamConfig {
	// A command may run for a day, and its ID stays used for a day more.
	const journalAge = events.MaxTimeout + events.Retention
	return []jetstream.StreamConfig{
		Usage(),
		{
			Name: events.StreamResults, Subjects: []string{events.ResultPrefix + "*"}, MaxAge: events.Retention,
			Discard: jetstream.DiscardNew, MaxMsgsPerSubject: 1, DiscardNewPerSubject: true,
		},
		{Name: events.StreamOutput, Subjects: []string{events.OutputPrefix + "*"}, MaxAge: events.Retention},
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

// IsConflict reports whether a write failed because its expected sequence was not the last.
func IsConflict(err error) bool {
	const wrongLastSequenceReplicated jetstream.ErrorCode = 10164
	api, ok := errors.AsType[*jetstream.APIError](err)
	return ok && (api.ErrorCode == jetstream.JSErrCodeStreamWrongLastSequence || api.ErrorCode == wrongLastSequenceReplicated)
}
