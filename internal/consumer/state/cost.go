package state

import (
	"slices"

	"github.com/shopspring/decimal"

	"github.com/sandmeter/sandmeter/internal/events"
	"github.com/sandmeter/sandmeter/internal/meter"
)

// cost finds the session's line for a sandbox, adding it if need be.
func (s *Session) cost(ref Ref) *events.SandboxCost {
	i := slices.IndexFunc(s.Costs, func(c events.SandboxCost) bool { return Ref{c.Provider, c.SandboxID} == ref })
	if i < 0 {
		i, s.Costs = len(s.Costs), append(s.Costs, events.SandboxCost{Provider: ref.Provider, SandboxID: ref.ID})
	}
	return &s.Costs[i]
}

func (s *Session) charge(ref Ref, ms int64, amount events.Micros) {
	c := s.cost(ref)
	c.RunningMS += ms
	c.AmountMicros += amount
}

// Cost is the session's cost up to now. It does not change the record.
func (rec Change) Cost(s *Session) *events.Cost { return rec.costs([]*Session{s})[0] }

// costs adds to each session's charges what readings taken now would charge it.
func (rec Change) costs(sessions []*Session) []*events.Cost {
	copies := make(map[meter.Holder]*Session, len(sessions))
	for _, s := range sessions {
		copies[s.Holder] = &Session{Costs: append([]events.SandboxCost{}, s.Costs...)}
	}
	for _, box := range rec.Sandboxes {
		if !slices.ContainsFunc(sessions, func(s *Session) bool { return box.Meter.Mentions(s.Holder) }) {
			continue
		}
		for _, r := range box.Meter.Clone().Advance(rec.Policy.Rates, rec.Now, meter.Unlimited) {
			for _, share := range r.Shares {
				if s := copies[share.Holder]; s != nil && !share.Idle {
					s.charge(box.Ref, share.RunningMS, share.Amount)
				}
			}
		}
	}
	costs := make([]*events.Cost, len(sessions))
	for i, s := range sessions {
		costs[i] = &events.Cost{BySandbox: copies[s.Holder].Costs}
		for _, c := range costs[i].BySandbox {
			costs[i].TotalMicros += c.AmountMicros
		}
	}
	return costs
}

func (rec Change) overBudget(s *Session) bool {
	return s.Budget != nil && rec.Cost(s).TotalMicros >= *s.Budget
}

// budgeted lists the sessions that may yet reach a budget, with what each has left.
func (rec Change) budgeted() (sessions []*Session, left []events.Micros) {
	for _, s := range rec.Sessions {
		if s.Open() && s.Budget != nil && !s.Exhausted {
			sessions = append(sessions, s)
		}
	}
	for i, cost := range rec.costs(sessions) {
		left = append(left, *sessions[i].Budget-max(0, cost.TotalMicros))
	}
	return sessions, left
}

// budgetAt is when a session will next reach its budget, at the present prices of all that it holds.
func (rec Change) budgetAt() Time {
	next := meter.Forever
	sessions, left := rec.budgeted()
	for i, s := range sessions {
		if left[i] <= 0 {
			return rec.Now
		}
		var perHour decimal.Decimal
		for _, box := range rec.holdings(s) {
			if box.Running(rec.Now) {
				perHour = perHour.Add(box.Meter.PerHourEach(rec.Policy.Rates, rec.Now))
			}
		}
		next = min(next, rec.Now+meter.TimeToSpend(left[i], perHour))
	}
	return next
}

// enforceBudgets stops the sessions that have reached their budgets, and all of a user's at the monthly limit.
func (rec Change) enforceBudgets() {
	defer rec.enforceLimit()
	sessions, left := rec.budgeted()
	for i, s := range sessions {
		if left[i] <= 0 {
			s.Exhausted = true
			rec.stopCommands(s, events.StatusBudgetExceeded)
			rec.LetGo(s, rec.Now)
		}
	}
}
