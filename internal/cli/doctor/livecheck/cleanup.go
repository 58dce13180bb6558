package livecheck

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"slices"
	"strings"
	"time"

	"github.com/sandmeter/sandmeter/internal/providers"
)

const (
	cleanupLimit = 2 * time.Minute
	// attemptLimit keeps one call that hangs from using up the time of the others.
	attemptLimit = 15 * time.Second
)

// ErrMayLand means that a create got no clear answer, and no sandbox has come of it so far.
var ErrMayLand = errors.New("a create got no clear answer, and no sandbox has come of it so far")

// Destroy destroys one of the visit's sandboxes, and gives its last description.
func (v *Visit) Destroy(ctx context.Context, id string) (providers.Sandbox, error) {
	ctx, cancel := context.WithTimeout(ctx, attemptLimit)
	defer cancel()
	last, err := providers.Retry(ctx, func(ctx context.Context) (providers.Sandbox, error) { return v.Provider.Destroy(ctx, id) })
	if errors.Is(err, providers.ErrNotFound) {
		err = nil
	}
	v.made[id] = err == nil
	return last, err
}

// Close destroys everything that the visit made, even if ctx has ended, and gives the IDs.
func (v *Visit) Close(ctx context.Context) (destroyed []string, err error) {
	ctx, cancel := context.WithTimeout(context.WithoutCancel(ctx), cleanupLimit)
	defer cancel()
	var trouble error
	var left []string
	_, _ = v.Await(ctx, func() (bool, error) { // the outcome is in left and unclear
		trouble, destroyed, left = nil, nil, nil
		if v.unclear > 0 {
			trouble = v.search(ctx)
		}
		for _, id := range slices.Sorted(maps.Keys(v.made)) {
			if !v.made[id] {
				if _, err := v.Destroy(ctx, id); err != nil {
					trouble, left = err, append(left, id)
					continue
				}
			}
			destroyed = append(destroyed, id)
		}
		return len(left) == 0 && v.unclear <= 0, nil
	})
	switch {
	case len(left) > 0:
		return destroyed, fmt.Errorf("could not destroy %s: %w", strings.Join(left, ", "), trouble)
	case v.unclear > 0:
		return destroyed, errors.Join(ErrMayLand, trouble)
	}
	return destroyed, nil
}

// search adds the sandboxes that bear the visit's mark and that no reply named.
func (v *Visit) search(ctx context.Context) error {
	ctx, cancel := context.WithTimeout(ctx, attemptLimit)
	defer cancel()
	mark := v.Spec.Mark
	note := func(sandbox providers.Sandbox) {
		if _, known := v.made[sandbox.ID]; !known && sandbox.Mark.Deployment == mark.Deployment {
			v.made[sandbox.ID] = false
			v.unclear--
		}
	}
	if sandbox, err := v.Provider.Find(ctx, mark); err == nil {
		note(sandbox)
	}
	for cursor := ""; ; {
		page, err := v.Provider.List(ctx, providers.Filter{Deployment: mark.Deployment, UserID: mark.UserID}, cursor)
		for _, sandbox := range page.Sandboxes {
			note(sandbox)
		}
		if cursor = page.Next; err != nil || cursor == "" {
			return err
		}
	}
}
