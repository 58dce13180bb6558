package streams

import (
	"context"
	"errors"
	"fmt"
	"strconv"

	"github.com/nats-io/nats.go/jetstream"

	"github.com/sandmeter/sandmeter/internal/events"
	"github.com/sandmeter/sandmeter/internal/ops"
)

// The default and the least value of COMMAND_STORE_BYTES.
const (
	DefaultCommandStore = 4 * ops.GiB
	MinCommandStore     = 12 * ops.MiB
)

// parts gives each stream's max_bytes, in 256ths of COMMAND_STORE_BYTES. The first four make up the whole.
// Only output and dead letters always get one, since they may drop their oldest. The others get one where
// the account insists on it. All together are 1.7 times the setting, which is at most half of the account.
var parts = map[string]int64{
	events.StreamOutput:         64,
	events.StreamDead:           16,
	events.StreamResults:        96,
	BucketStream(BucketJournal): 80,

	events.StreamUsage:           128,
	events.StreamCommands:        28,
	BucketStream(BucketUsers):    8,
	BucketStream(BucketSessions): 8,
	BucketStream(BucketIndex):    4,
	BucketStream(BucketPresence): 1,
}

func part(stream string, commandStore int64) int64 { return commandStore / 256 * parts[stream] }

// account gives the use and the limits that apply to streams with this many replicas.
func account(ctx context.Context, js jetstream.JetStream, replicas int) (jetstream.Tier, error) {
	info, err := js.AccountInfo(ctx)
	if err != nil {
		return jetstream.Tier{}, fmt.Errorf("read the NATS account's limits: %w", err)
	}
	if tier, ok := info.Tiers["R"+strconv.Itoa(max(replicas, 1))]; ok {
		return tier, nil
	}
	return info.Tier, nil
}

// commandStore is the setting, or half of an account that is too small for it.
func commandStore(setting ops.Size, account jetstream.Tier, replicas int) int64 {
	if limit := account.Limits.MaxStore; limit > 0 {
		return min(int64(setting), limit/2/int64(max(replicas, 1)))
	}
	return int64(setting)
}

// Use is how much of something is taken, in bytes.
type Use struct{ Bytes, Limit int64 }

// Space is how the parts of COMMAND_STORE_BYTES stand.
type Space struct {
	// Results counts the journal too.
	Results, Output, Dead Use
	// OldestOutput is the sequence of the oldest message in the output stream.
	OldestOutput uint64
	// Uncapped names those of the output and dead-letter streams whose own limit is above their part.
	Uncapped []string
}

// MeasureSpace reads the sizes of the streams that COMMAND_STORE_BYTES covers.
// Where a stream's own max_bytes leaves less room than its part, that counts.
func MeasureSpace(ctx context.Context, js jetstream.JetStream, setting ops.Size, replicas int) (Space, error) {
	ctx, cancel := context.WithTimeout(ctx, CallTimeout)
	defer cancel()
	limits, err := account(ctx, js, replicas)
	if err != nil {
		return Space{}, err
	}
	var space Space
	whole := commandStore(setting, limits, replicas)
	for _, group := range []struct {
		use     *Use
		streams []string
	}{
		{&space.Results, []string{events.StreamResults, BucketStream(BucketJournal)}},
		{&space.Output, []string{events.StreamOutput}},
		{&space.Dead, []string{events.StreamDead}},
	} {
		tightest := whole
		for _, name := range group.streams {
			stream, err := js.Stream(ctx, name)
			if err != nil {
				return Space{}, fmt.Errorf("measure %s: %w", name, err)
			}
			config, state := stream.CachedInfo().Config, stream.CachedInfo().State
			group.use.Bytes += int64(state.Bytes)
			group.use.Limit += part(name, whole)
			if config.MaxBytes > 0 {
				tightest = min(tightest, config.MaxBytes-int64(state.Bytes))
			}
			if name == events.StreamOutput {
				space.OldestOutput = state.FirstSeq
			}
			if config.Discard == jetstream.DiscardOld && (config.MaxBytes <= 0 || config.MaxBytes > part(name, whole)) {
				space.Uncapped = append(space.Uncapped, name)
			}
		}
		group.use.Limit = min(group.use.Limit, group.use.Bytes+tightest)
	}
	return space, nil
}

// CheckStore says whether NATS still stores anything, with an [ErrFull] if it has no room. A client
// cannot read the server's own limit, so the only way to know is to write. It needs the consumer's permissions.
func CheckStore(ctx context.Context, js jetstream.JetStream, replicas int) error {
	ctx, cancel := context.WithTimeout(ctx, CallTimeout)
	defer cancel()
	use, err := account(ctx, js, replicas)
	if err != nil {
		return err
	}
	if limit := use.Limits.MaxStore; limit > 0 && limit-int64(use.Store) < js.Conn().MaxPayload() && int64(use.Store) > limit/10*9 {
		return fmt.Errorf("the NATS account's store %w: it holds %s of %s; raise its max_file, or remove other streams",
			ErrFull, ops.Size(use.Store).About(), ops.Size(limit).About())
	}
	probe, err := Encode(new(fmt.Sprintf("%1024s", "")))
	if err != nil {
		return err
	}
	return OpenBucket(js, BucketIndex).Put(ctx, "probe", probe)
}

// The codes of JetStream's errors that nats.go has no name for.
const (
	codeAccountFull         jetstream.ErrorCode = 10002
	codeServerFull          jetstream.ErrorCode = 10023
	codeNoRoomToReserve     jetstream.ErrorCode = 10047
	codeMessageTooLarge     jetstream.ErrorCode = 10054
	codeWorkQueueUnfiltered jetstream.ErrorCode = 10099
	codeWorkQueueOverlap    jetstream.ErrorCode = 10100
)

func hasCode(err error, codes ...jetstream.ErrorCode) bool {
	api, ok := errors.AsType[*jetstream.APIError](err)
	for _, code := range codes {
		if ok && api.ErrorCode == code {
			return true
		}
	}
	return false
}
