package state

import (
	"cmp"

	"github.com/shopspring/decimal"

	"github.com/sandmeter/sandmeter/internal/events"
	"github.com/sandmeter/sandmeter/internal/meter"
)

// Spending is a user's account for one month. It changes in the same write as the
// readings that it counts, so it agrees with the ledger whichever consumer takes them.
type Spending struct {
	// Total is the sum of the readings taken in Month, which is written like "2026-12".
	// That is the month in which the ledger books them, whenever the sandbox ran.
	Month string        `json:"month,omitempty"`
	Total events.Micros `json:"total,omitempty"`
	// Limit overrides the deployment's, and LimitSet is when the command that last set or cleared it was stored.
	Limit    *events.Micros `json:"limit,omitempty"`
	LimitSet Time           `json:"limit_set,omitempty"`
	// Reached means that the limit was reached when it was last enforced. Sandboxes then pause without waiting.
	Reached bool `json:"reached,omitempty"`
}

func monthOf(t Time) string { return t.UTC().Format("2006-01") }

// add counts an amount that was booked in the given month. One of an earlier month no longer matters.
func (s *Spending) add(month string, amount events.Micros) {
	if month > s.Month {
		s.Month, s.Total = month, 0
	}
	if month == s.Month {
		s.Total += amount
	}
}

func (rec Change) limit() *events.Micros { return cmp.Or(rec.Spending.Limit, rec.Policy.MonthlyLimit) }

// spent adds to this month's readings those that would be taken now.
func (rec Change) spent() (total events.Micros) {
	if rec.Spending.Month == monthOf(rec.Now) {
		total = rec.Spending.Total
	}
	for _, box := range rec.Sandboxes {
		if box.Meter.Owes(rec.Now) {
			ahead := box.Meter.Clone()
			ahead.Advance(rec.Policy.Rates, rec.Now, meter.Unlimited)
			total += ahead.Total() - box.Meter.Total()
		}
	}
	return total
}

// UserCost is the user's cost for this month, up to now. It does not change the record.
func (rec Change) UserCost() *events.UserCost {
	return &events.UserCost{Month: monthOf(rec.Now), TotalMicros: rec.spent(), LimitMicros: rec.limit()}
}

// SetLimit gives the user a monthly limit of their own, or with nil the deployment's.
// stored is when the command entered the queue: an older one that is delivered late undoes nothing.
func (rec Change) SetLimit(limit *events.Micros, stored Time) {
	if stored >= rec.Spending.LimitSet {
		rec.Spending.Limit, rec.Spending.LimitSet = limit, stored
		rec.enforceLimit()
	}
}

func (rec Change) overLimit() bool { return rec.limit() != nil && rec.spent() >= *rec.limit() }

// limitRefusal refuses new work to a user who has reached their limit.
func (rec Change) limitRefusal() error {
	if !rec.overLimit() {
		return nil
	}
	return events.Errorf(events.CodeUserLimitExceeded, "this user has reached their limit of %d micros for %s; work goes on next month, or once set_limit raises it",
		*rec.limit(), monthOf(rec.Now))
}

// enforceLimit stops all that a user at their limit has running. The sessions stay open, and work again once there is room.
func (rec Change) enforceLimit() {
	if rec.Spending.Reached = rec.overLimit(); !rec.Spending.Reached {
		return
	}
	for _, s := range rec.Sessions {
		if s.Open() && !s.OverLimit {
			s.OverLimit = true
			rec.stopCommands(s, events.StatusBudgetExceeded)
			rec.LetGo(s, rec.Now)
		}
	}
}

// limitAt is when enforceLimit may next have something to do, at the present prices of all that runs.
func (rec Change) limitAt() Time {
	var perHour decimal.Decimal
	running := false
	if rec.limit() != nil || rec.Spending.Reached {
		for _, box := range rec.Sandboxes {
			if box.Meter.Runs.Has(rec.Now) {
				running, perHour = true, perHour.Add(box.Meter.PerHour(rec.Policy.Rates, rec.Now))
			}
		}
	}
	switch {
	case !running:
		return meter.Forever
	case rec.overLimit() != rec.Spending.Reached:
		return rec.Now
	case rec.Spending.Reached:
		return meter.Forever
	}
	return rec.Now + meter.TimeToSpend(*rec.limit()-max(0, rec.spent()), perHour)
}
