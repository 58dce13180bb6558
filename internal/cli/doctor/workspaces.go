package doctor

import (
	"context"
	"errors"

	"github.com/nats-io/nats.go/jetstream"

	"github.com/sandmeter/sandmeter/internal/consumer/workspace"
	"github.com/sandmeter/sandmeter/internal/consumer/workspace/objects"
)

const workspacesName = "files"

// checkWorkspaces checks any store but NATS's, which is checked with the rest of NATS.
func (d *doctor) checkWorkspaces(ctx context.Context) []line {
	switch cfg := d.Consumer.Workspaces; {
	case !cfg.On():
		return []line{{skipped, workspacesName, "WORKSPACE_STORE is not set, so a session that falls back leaves its files behind", ""}}
	case cfg.Store == workspace.StoreNATS:
		return nil
	}
	return d.checkWorkspaceStore(ctx, nil, "Check that the bucket exists, AWS_ENDPOINT_URL and AWS_REGION, and that the AWS_* keys may put, get, list and delete under the prefix.")
}

func (d *doctor) checkWorkspacesInNATS(ctx context.Context, js jetstream.JetStream) []line {
	if d.Consumer.Workspaces.Store != workspace.StoreNATS {
		return nil
	}
	return d.checkWorkspaceStore(ctx, js, "Check that NATS has room for another stream, and that the consumer has the permissions for "+objects.Bucket+" that deploy/nats-access.conf gives it.")
}

func (d *doctor) checkWorkspaceStore(ctx context.Context, js jetstream.JetStream, remedy string) []line {
	store, err := d.Consumer.Workspaces.Open(js, d.Consumer.NATS.Replicas)
	if err != nil {
		return nil // the settings' line has said why
	}
	if err = objects.Check(ctx, store); err == nil {
		return []line{{passed, workspacesName, "checkpoints go to " + store.String() + ", which stored, listed, gave back and deleted an object", ""}}
	}
	if errors.Is(err, objects.ErrFull) {
		remedy = "Give the store more room (for NATS: `nats stream edit " + objects.Stream + " --max-bytes`), or terminate workspaces that are no longer needed."
	}
	return []line{{failed, workspacesName, "no checkpoint can be stored: " + err.Error(), remedy}}
}
