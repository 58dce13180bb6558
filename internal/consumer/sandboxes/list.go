package sandboxes

import (
	"context"
	"time"

	"github.com/sandmeter/sandmeter/internal/events"
	"github.com/sandmeter/sandmeter/internal/providers"
)

// List visits every page of a list. admit, if given, is called before each.
func (p *Pool) List(ctx context.Context, filter providers.Filter, admit func() error, visit func(providers.Sandbox)) error {
	const pageTimeout = 15 * time.Second
	for cursor := ""; ; {
		if admit != nil {
			if err := admit(); err != nil {
				return err
			}
		}
		callCtx, cancel := context.WithTimeout(p.Measuring(ctx), pageTimeout)
		page, err := providers.Retry(callCtx, func(callCtx context.Context) (providers.Page, error) { return p.Provider.List(callCtx, filter, cursor) })
		cancel()
		if err != nil {
			return err
		}
		for _, seen := range page.Sandboxes {
			if events.ValidID(seen.ID) {
				visit(seen)
			}
		}
		if cursor = page.Next; cursor == "" {
			return nil
		}
	}
}

// ListUser visits the sandboxes that bear a user's mark, in any state but gone.
func (p *Pool) ListUser(ctx context.Context, userID string, visit func(providers.Sandbox)) error {
	return p.List(ctx, providers.Filter{Deployment: p.deployment, UserID: userID}, nil, func(seen providers.Sandbox) {
		if p.MarkedUser(seen) == userID {
			visit(seen)
		}
	})
}
