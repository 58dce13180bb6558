package doctor

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"strings"
	"time"

	"github.com/nats-io/nats.go"
	"github.com/nats-io/nats.go/jetstream"

	"github.com/sandmeter/sandmeter/internal/consumer/store"
	"github.com/sandmeter/sandmeter/internal/events"
	"github.com/sandmeter/sandmeter/internal/providers/registry"
	"github.com/sandmeter/sandmeter/internal/streams"
)

func (d *doctor) checkNATS(ctx context.Context) []line {
	const name = "NATS"
	cfg := d.Consumer.NATS
	if cfg.URL == "" {
		return []line{{skipped, name, "NATS_URL is not set", ""}}
	}
	nc, err := streams.Connect(cfg, streams.RoleConsumer, slog.New(slog.DiscardHandler))
	if err != nil {
		return []line{{failed, name, err.Error(), natsRemedy(err)}}
	}
	defer nc.Close()
	js, err := jetstream.New(nc)
	if err == nil {
		asking, cancel := context.WithTimeout(ctx, streams.CallTimeout)
		defer cancel()
		_, err = js.AccountInfo(asking)
	}
	switch {
	case errors.Is(nc.LastError(), nats.ErrPermissionViolation):
		return []line{{warned, name, "connected to " + cfg.Hosts() + ", as a user who may not see the streams", "To check those too, use the consumer's NATS_URL or NATS_CREDS."}}
	case err != nil:
		return []line{{failed, name, "JetStream does not answer at " + cfg.Hosts() + ": " + err.Error(), "Start nats-server with JetStream on (-js), and enable it for this account."}}
	case nc.MaxPayload() < 1<<20:
		return []line{{failed, name, fmt.Sprintf("max_payload is %d bytes, too little for a piece of a file", nc.MaxPayload()), "Set max_payload to 1MB or more in the server's configuration."}}
	}
	if err := streams.CheckVersion(nc.ConnectedServerVersion()); err != nil {
		return []line{{failed, name, err.Error(), "Upgrade the server."}}
	}
	lines := []line{{passed, name, fmt.Sprintf("version %s with JetStream at %s", nc.ConnectedServerVersion(), cfg.Hosts()), ""}}
	found, verdict := checkStreams(ctx, js, cfg.Replicas)
	if lines = append(lines, verdict); found == nil {
		return lines
	}
	lines = append(lines, checkSpace(ctx, js, d.Consumer)...)
	lines = append(lines, d.checkWorkspacesInNATS(ctx, js)...)
	return append(append(lines, checkConsumers(ctx, js, found)), checkSwitches(ctx, js)...)
}

func natsRemedy(err error) string {
	switch text := strings.ToLower(err.Error()); {
	case strings.Contains(text, "authorization"), strings.Contains(text, "authentication"):
		return "Put the right token, or user and password, in NATS_URL; or set NATS_CREDS."
	case strings.Contains(text, "tls"), strings.Contains(text, "certificate"):
		return "Check NATS_TLS_CA, NATS_TLS_CERT and NATS_TLS_KEY against the server's TLS settings."
	}
	return "Start NATS or correct NATS_URL, and check any file that NATS_CREDS names. `sandmeter up` runs one for you."
}

// checkStreams gives the streams by name, or nil unless it found them all.
func checkStreams(ctx context.Context, js jetstream.JetStream, replicas int) (map[string]*jetstream.StreamInfo, line) {
	const name = "streams"
	found := map[string]*jetstream.StreamInfo{}
	var missing, volatile, fewer []string
	for _, want := range streams.All() {
		stream, err := js.Stream(ctx, want.Name)
		if errors.Is(err, jetstream.ErrStreamNotFound) {
			missing = append(missing, want.Name)
			continue
		}
		if err != nil {
			return nil, line{failed, name, want.Name + ": " + err.Error(), "Check the server's log, and that this user has the consumer's permissions."}
		}
		info := stream.CachedInfo()
		if found[want.Name] = info; info.Config.Storage != jetstream.FileStorage {
			volatile = append(volatile, want.Name)
		}
		if info.Config.Replicas < replicas {
			fewer = append(fewer, want.Name)
		}
	}
	if len(missing) > 0 {
		return nil, line{warned, name, fmt.Sprintf("%d of %d do not exist yet, such as %s", len(missing), len(streams.All()), missing[0]), "Start the consumer, which creates them."}
	}
	if err := streams.NewKeeper(js, replicas, streams.All()...).Check(ctx); err != nil {
		return found, line{failed, name, err.Error(), "Raise the limit with `nats stream edit`."}
	}
	if err := streams.CheckStore(ctx, js, replicas); err != nil {
		return found, line{failed, name, err.Error(), "Nothing is stored until NATS has room. Raise max_file_store or the account's max_file, or remove other streams."}
	}
	switch usage := found[events.StreamUsage].Config; {
	case len(volatile) > 0:
		return found, line{failed, name, "kept in memory, and lost at a restart: " + strings.Join(volatile, ", "), "Create them again with file storage, after `settler archive`."}
	case usage.MaxAge > 0 || usage.Discard == jetstream.DiscardOld && (usage.MaxMsgs > 0 || usage.MaxBytes > 0):
		return found, line{warned, name, events.StreamUsage + " drops old events, so the ledger cannot be rebuilt from it", "Lift its limits with `nats stream edit`, or keep what `settler archive` writes."}
	case len(fewer) > 0:
		return found, line{warned, name, "fewer replicas than NATS_REPLICAS: " + strings.Join(fewer, ", "), "Raise them with `nats stream edit --replicas`."}
	}
	return found, line{passed, name, fmt.Sprintf("all %d exist, on disk and with room", len(found)), ""}
}

func checkConsumers(ctx context.Context, js jetstream.JetStream, found map[string]*jetstream.StreamInfo) line {
	const name = "consumers"
	if err := streams.CheckQueue(ctx, js); err != nil {
		return line{failed, name, err.Error(), "To watch commands, use a plain subscription to sandbox.cmd.> instead."}
	}
	live, queued := found[streams.BucketStream(streams.BucketPresence)].State.Msgs, found[events.StreamCommands].State.Msgs
	if live == 0 {
		return line{warned, name, fmt.Sprintf("none is running; commands waiting: %d", queued), "Start the consumer. If it is running, its /readyz says what it lacks."}
	}
	return line{passed, name, fmt.Sprintf("%d seen in the last %s; commands waiting or running: %d", live, streams.PresenceTTL, queued), ""}
}

func checkSwitches(ctx context.Context, js jetstream.JetStream) (lines []line) {
	for _, provider := range registry.Names() {
		switch sw, err := store.OpenSwitches(js).Read(ctx, provider); {
		case err != nil:
			lines = append(lines, line{failed, "switches", err.Error(), "Set the switch afresh with `sandmeter provider enable " + provider + "`."})
		case sw.Drained:
			lines = append(lines, line{
				warned, "switches", fmt.Sprintf("%s has been drained since %s UTC", provider, sw.Changed.UTC().Format(time.DateTime)),
				"When it is fit again, run `sandmeter provider enable " + provider + "`.",
			})
		}
	}
	return lines
}
