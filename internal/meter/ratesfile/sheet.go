package ratesfile

import (
	"errors"

	"github.com/sandmeter/sandmeter/internal/meter"
	"github.com/sandmeter/sandmeter/internal/sheet"
)

var columns = []sheet.Column{
	{Names: []string{"provider"}},
	{Names: []string{"from"}},
	{Names: []string{"vcpu_hour_usd"}},
	{Names: []string{"gib_hour_usd"}},
	// Other columns are passed over, but passing over an end date would price usage in a way that its author did not mean.
	{Names: []string{"to", "until", "end", "valid to", "valid until", "end date"}, Optional: true},
}

func parseSheet(content []byte, providers []string) ([]meter.Rate, error) {
	table, err := sheet.Parse(content, columns)
	if err != nil {
		return nil, err
	}
	reader := entryReader{providers: providers, number: table.Notation("vcpu_hour_usd", "gib_hour_usd").Dollars}
	var list []meter.Rate
	var faults []error
	for _, row := range table.Rows {
		rate, problems := reader.read(func(name string) string { return table.Cell(row, name) })
		if table.Cell(row, "to") != "" {
			problems = append(problems, "a rate has no end date, and holds until the provider's next one; give that one a row")
		}
		list, faults = append(list, rate), append(faults, row.Fault(problems))
	}
	return list, errors.Join(faults...)
}
