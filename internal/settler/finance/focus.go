package finance

import (
	"cmp"
	"context"
	"encoding/csv"
	"encoding/json"
	"io"
	"time"

	"github.com/shopspring/decimal"

	"github.com/sandmeter/sandmeter/internal/events"
	"github.com/sandmeter/sandmeter/internal/ledger"
)

// DefaultIssuer stands in a FOCUS export for whoever sends the invoices.
const DefaultIssuer = "Sandmeter"

// charge is an entry as FOCUS sees it.
type charge struct {
	ledger.Entry
	issuer string
	// billed is the month that it is invoiced in.
	billed Period
}

// focusColumns is FOCUS 1.4's mandatory columns, those conditional ones that we
// can fill, and ours, which FOCUS wants last and prefixed. An empty cell is null.
var focusColumns = []struct {
	name  string
	value func(charge) string
}{
	{"BilledCost", charge.cost},
	{"BillingAccountId", charge.account},
	{"BillingAccountName", charge.account},
	{"BillingCurrency", func(charge) string { return "USD" }},
	{"BillingPeriodEnd", func(c charge) string { return focusTime(c.billed.End) }},
	{"BillingPeriodStart", func(c charge) string { return focusTime(c.billed.Start) }},
	{"ChargeCategory", charge.category},
	{"ChargeClass", charge.class},
	{"ChargeDescription", func(c charge) string { return spreadsheetText(Describe(c.Entry)) }},
	{"ChargePeriodEnd", charge.end},
	{"ChargePeriodStart", func(c charge) string { return focusTime(c.Start) }},
	{"ConsumedQuantity", charge.quantity},
	{"ConsumedUnit", charge.unit},
	{"ContractedCost", charge.cost},
	{"EffectiveCost", charge.cost},
	{"HostProviderName", charge.provider},
	{"InvoiceIssuerName", func(c charge) string { return spreadsheetText(c.issuer) }},
	{"ListCost", charge.cost},
	{"PricingQuantity", charge.quantity},
	{"PricingUnit", charge.unit},
	{"ResourceId", charge.resource},
	{"ServiceCategory", func(charge) string { return "Compute" }},
	{"ServiceName", func(charge) string { return "Sandbox" }},
	{"ServiceProviderName", charge.provider},
	{"Tags", charge.tags},
	{"x_Kind", func(c charge) string { return spreadsheetText(string(c.Kind)) }},
	{"x_SessionId", func(c charge) string { return spreadsheetText(c.SessionID) }},
	{"x_AdjustmentId", func(c charge) string { return spreadsheetText(c.AdjustmentID) }},
}

func (r Report) writeFOCUS(ctx context.Context, snapshot *ledger.Snapshot, w io.Writer, sum *Summary) error {
	out, cells := csv.NewWriter(w), make([]string, len(focusColumns))
	for i, column := range focusColumns {
		cells[i] = column.name
	}
	_ = out.Write(cells) // Error reports it.
	err := snapshot.Entries(ctx, r.Selection(), ledger.Window{}, func(p ledger.Entry) error {
		// ChargeClass and ChargePeriodStart already say what is for an earlier month.
		if err := sum.add(p.RunningMS, p.Amount, 0); err != nil {
			return err
		}
		c := charge{Entry: p, issuer: cmp.Or(r.Issuer, DefaultIssuer), billed: MonthOf(p.BookedAt)}
		if r.Statement {
			c.billed = r.Period
		}
		for i, column := range focusColumns {
			cells[i] = column.value(c)
		}
		return out.Write(cells)
	})
	if err != nil {
		return err
	}
	out.Flush()
	return out.Error()
}

// Describe says in words what an entry charges for.
func Describe(p ledger.Entry) string {
	switch p.Kind {
	case events.KindCompute:
		return "Sandbox time held by a session"
	case events.KindIdle:
		return "Sandbox time that no session held"
	case events.KindCorrection:
		return "Correction of sandbox time on " + p.Start.UTC().Format(time.DateOnly)
	case events.KindTrueUp:
		return "True-up to the provider's own figure"
	default:
		return p.Reason
	}
}

// ForEarlierMonth reports whether an entry is for a month before the one it was booked in.
func ForEarlierMonth(p ledger.Entry) bool { return p.Start.Before(MonthOf(p.BookedAt).Start) }

func focusTime(t time.Time) string { return t.UTC().Format(time.RFC3339) }

func (c charge) cost() string     { return c.Amount.USD() }
func (c charge) account() string  { return spreadsheetText(c.UserID) }
func (c charge) provider() string { return spreadsheetText(cmp.Or(c.Provider, c.issuer)) }
func (c charge) resource() string { return spreadsheetText(c.SandboxID) }

// category keeps Usage for entries with running time, since FOCUS wants a quantity on those.
func (c charge) category() string {
	switch {
	case metered(c.Kind):
		return "Usage"
	case c.Origin == events.OriginManual && c.Amount < 0:
		return "Credit"
	}
	return "Adjustment"
}

func (c charge) class() string {
	if c.Start.Before(c.billed.Start) {
		return "Correction"
	}
	return ""
}

// end is exclusive and in whole seconds, so it is rounded up, and an instant takes the second it falls in.
func (c charge) end() string {
	end := c.End.Add(time.Second - 1)
	if !c.End.After(c.Start) {
		end = c.Start.Add(time.Second)
	}
	return focusTime(end)
}

// quantity is in seconds, which unlike hours hold milliseconds exactly.
func (c charge) quantity() string {
	if !metered(c.Kind) {
		return ""
	}
	return decimal.New(c.RunningMS, -3).StringFixed(3)
}

func (c charge) unit() string {
	if !metered(c.Kind) {
		return ""
	}
	return "Seconds"
}

func (c charge) tags() string {
	if len(c.Labels) == 0 {
		return ""
	}
	text, _ := json.Marshal(c.Labels) // A map of strings always encodes.
	return string(text)
}

// metered reports whether entries of a kind are running time at a rate.
func metered(kind events.Kind) bool {
	return kind != events.KindTrueUp && kind != events.KindAdjustment
}
