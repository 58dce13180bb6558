package finance

import (
	"bytes"
	"compress/flate"
	"encoding/json"
	"fmt"

	"github.com/sandmeter/sandmeter/internal/events"
)

// packedAdjustments is a list that is filled, sealed and then read any number of times.
//
// A month's repricing can hold millions, which differ in little but ID and
// amount. Compressing them needs neither a writable disk nor a Postgres snapshot
// that stays open while they are posted.
type packedAdjustments struct {
	count  int
	data   bytes.Buffer
	packer *flate.Writer
}

func (l *packedAdjustments) add(a events.Adjustment) error {
	if l.packer == nil {
		l.packer, _ = flate.NewWriter(&l.data, flate.BestSpeed) // Only an unknown level fails.
	}
	l.count++
	return json.NewEncoder(l.packer).Encode(a)
}

func (l *packedAdjustments) seal() error {
	if l.packer == nil {
		return nil
	}
	return l.packer.Close()
}

func (l *packedAdjustments) each(fn func(events.Adjustment) error) error {
	in := json.NewDecoder(flate.NewReader(bytes.NewReader(l.data.Bytes())))
	for range l.count {
		var a events.Adjustment
		if err := in.Decode(&a); err != nil {
			return fmt.Errorf("unpack the plan: %w", err)
		}
		if err := fn(a); err != nil {
			return err
		}
	}
	return nil
}
