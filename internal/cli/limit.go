package cli

import (
	"context"
	"errors"
	"fmt"

	"github.com/sandmeter/sandmeter/client"
	"github.com/sandmeter/sandmeter/internal/events"
	"github.com/sandmeter/sandmeter/internal/settler/finance"
	"github.com/sandmeter/sandmeter/internal/streams"
)

type limitVerb struct {
	userFlags
	USD *string `arg:"" name:"usd" optional:"" help:"The new limit in dollars, or \"default\" for the deployment's. Without it, the limit is only shown."`
}

func (limitVerb) Help() string {
	return `The limit is for a UTC month, over all the user's workspaces. At the limit their commands end, and new ones are refused.

    sandmeter limit -u ada
    sandmeter limit -u ada 25`
}

func (v limitVerb) Run(ctx context.Context) error {
	var limit *client.Micros
	if v.USD != nil && *v.USD != "default" {
		micros, err := events.ParseUSD(*v.USD)
		if err != nil {
			return exit{exitUsage, fmt.Errorf(`the limit must be dollars with at most six decimals, such as 25 or 0.50, or "default"; got %q`, *v.USD)}
		}
		limit = &micros
	}
	err := v.query(ctx, streams.RoleAgent, func(ctx context.Context, d *deployment) (err error) {
		var cost *client.UserCost
		if v.USD == nil {
			cost, err = d.client.Usage(ctx, v.userID())
		} else {
			cost, err = d.client.SetLimit(ctx, v.userID(), limit)
		}
		if err == nil {
			fmt.Println(describeLimit(v.userID(), cost))
		}
		return err
	})
	if errors.Is(err, errForbidden) {
		return errors.New("this NATS user may not send commands; use an agent's credentials")
	}
	return err
}

func describeLimit(userID string, cost *client.UserCost) string {
	spent := fmt.Sprintf("%s has spent %s in %s", userID, finance.Dollars(cost.TotalMicros), cost.Month)
	switch {
	case cost.LimitMicros == nil:
		return spent + ", and has no limit."
	case cost.TotalMicros >= *cost.LimitMicros:
		return fmt.Sprintf("%s, and has reached the limit of %s.", spent, finance.Dollars(*cost.LimitMicros))
	}
	return fmt.Sprintf("%s, of a limit of %s.", spent, finance.Dollars(*cost.LimitMicros))
}
