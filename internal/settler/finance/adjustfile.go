package finance

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"
	"time"

	"github.com/sandmeter/sandmeter/internal/events"
	"github.com/sandmeter/sandmeter/internal/ledger"
	"github.com/sandmeter/sandmeter/internal/sheet"
)

var adjustmentColumns = []sheet.Column{
	{Names: []string{"id", "ticket", "adjustment_id"}},
	{Names: []string{"user", "user_id"}},
	{Names: []string{"usd", "amount", "amount_usd"}},
	{Names: []string{"reason"}},
	{Names: []string{"for"}, Optional: true},
	{Names: []string{"session", "session_id"}, Optional: true},
}

// maxFaultsShown keeps a file that is wrong throughout from filling the screen.
const maxFaultsShown = 20

// AdjustmentFile is a spreadsheet of credits and charges.
type AdjustmentFile struct {
	Rows []AdjustmentRow
	// Doubts are the names in it that may be slips, and Notes what else its author should know.
	Doubts, Notes []string
}

// AdjustmentRow is one row of an [AdjustmentFile].
type AdjustmentRow struct {
	// Number counts from 1 at the top of the file.
	Number int
	events.Adjustment
	// Posted means that this very adjustment was posted before.
	Posted bool
}

// ReadAdjustments reads a CSV or XLSX file, and fails unless every row is sound.
// The ledger says which of its columns are labels and, with the stream if that is not nil, which rows are posted.
func ReadAdjustments(ctx context.Context, snapshot *ledger.Snapshot, stream *Stream, content []byte, author string) (*AdjustmentFile, error) {
	table, err := sheet.Parse(content, adjustmentColumns)
	if err != nil {
		return nil, err
	}
	file := &AdjustmentFile{}
	labels, err := file.labelColumns(ctx, snapshot, table.Others)
	if err != nil {
		return nil, err
	}
	reader := rowReader{table: table, notation: table.Notation("usd"), labels: labels, author: author}
	var faults []error
	rowOf := map[string]int{}
	for _, row := range table.Rows {
		a, problems := reader.read(row)
		if first := rowOf[a.ID]; first != 0 && a.ID != "" {
			problems = append(problems, fmt.Sprintf("row %d has the ID %q too, and each needs its own", first, a.ID))
		}
		rowOf[a.ID] = row.Number
		if err := row.Fault(problems); err != nil {
			faults = append(faults, err)
		}
		file.Rows = append(file.Rows, AdjustmentRow{Number: row.Number, Adjustment: a})
	}
	if faults != nil {
		return nil, firstFew(faults)
	}
	posted, err := AlreadyPosted(ctx, snapshot, stream, file.Pending())
	if err != nil {
		return nil, err
	}
	for i := range file.Rows {
		file.Rows[i].Posted = posted[i]
	}
	return file, file.checkNames(ctx, snapshot)
}

func firstFew(faults []error) error {
	if more := len(faults) - maxFaultsShown; more > 0 {
		faults = append(faults[:maxFaultsShown], fmt.Errorf("and %s", count(int64(more), "more row", "more rows")))
	}
	return errors.Join(faults...)
}

// labelColumns gives the position of each label's column: one named label:KEY, or by a key that the ledger knows.
func (f *AdjustmentFile) labelColumns(ctx context.Context, snapshot *ledger.Snapshot, others []sheet.Header) (map[string]int, error) {
	if len(others) == 0 {
		return nil, nil
	}
	known, err := labelKeys(ctx, snapshot)
	if err != nil {
		return nil, err
	}
	positions := map[string]int{}
	for _, column := range others {
		key := column.Name
		prefix, rest, _ := strings.Cut(column.Name, ":")
		declared := sheet.SameName(prefix, "label") && rest != ""
		if declared {
			key = strings.TrimSpace(rest)
		}
		if i := slices.IndexFunc(known, func(k string) bool { return Fold(k) == Fold(key) }); i >= 0 && !slices.Contains(known, key) {
			key = known[i]
		}
		if _, repeated := positions[key]; repeated {
			return nil, fmt.Errorf("two columns give the label %q; remove one", key)
		}
		switch near := closest(key, append([]string{"session"}, known...)); {
		case declared || slices.Contains(known, key):
			positions[key] = column.Position
		case near != "":
			f.Doubts = append(f.Doubts, fmt.Sprintf("The column %q is not read. Did you mean %q?", column.Name, near))
		default:
			f.Notes = append(f.Notes, fmt.Sprintf("The column %q is not read. If it is a label, name it label:KEY.", column.Name))
		}
	}
	return positions, nil
}

type rowReader struct {
	table    *sheet.Table
	notation sheet.Notation
	labels   map[string]int
	author   string
}

// read lists everything that is wrong with the row.
func (r rowReader) read(row sheet.Row) (a events.Adjustment, problems []string) {
	cell := func(column string) string { return r.table.Cell(row, column) }
	for _, column := range adjustmentColumns {
		if !column.Optional && cell(column.Names[0]) == "" {
			problems = append(problems, column.String()+" is empty")
		}
	}
	a = events.Adjustment{
		ID: cell("id"), UserID: cell("user"), Reason: cell("reason"), SessionID: cell("session"),
		Origin: events.OriginManual, Author: r.author, Labels: events.Labels{},
	}
	for key, position := range r.labels {
		if value := row.At(position); value != "" {
			a.Labels[key] = value
		}
	}
	var err error
	if a.AmountMicros, err = parseAmount(r.notation, cell("usd")); err != nil && cell("usd") != "" {
		problems = append(problems, fmt.Sprintf("the amount %q %v", cell("usd"), err))
	}
	if err := SetPeriod(&a, "for", cell("for"), time.Now()); err != nil {
		problems = append(problems, err.Error())
	}
	if err := CheckAdjustment(a); err != nil && problems == nil {
		problems = append(problems, err.Error())
	}
	return a, problems
}

// SetPeriod gives an adjustment the month or day that it is for, unless value is empty. name says where that was given.
func SetPeriod(a *events.Adjustment, name, value string, now time.Time) error {
	if value == "" {
		return nil
	}
	period, err := ParseMonthOrDay(name, value)
	if err != nil {
		return err
	}
	if period.Start.After(now.AddDate(1, 0, 0)) {
		return fmt.Errorf("%s %s is more than a year ahead", name, value)
	}
	a.From, a.To = period.Start, period.End
	return nil
}
