package state

import (
	"maps"

	"github.com/sandmeter/sandmeter/internal/events"
)

// labelBytes bounds the label sets in one record, which every command reads.
const labelBytes = 64 << 10

// KeepLabels puts a label set in the record under its key. It reports false if there is no room.
func (rec Change) KeepLabels(key string, labels events.Labels) bool {
	size := labelSize(labels)
	for _, kept := range rec.LabelSets {
		size += labelSize(kept)
	}
	if size > labelBytes {
		return false
	}
	if rec.LabelSets == nil {
		rec.LabelSets = map[string]events.Labels{}
	}
	rec.LabelSets[key] = labels
	return true
}

func labelSize(labels events.Labels) (size int) {
	const punctuation = len(`"":"",`)
	for key, value := range labels {
		size += len(key) + len(value) + punctuation
	}
	return size
}

// DropUnusedLabels comes after every change. It keeps the label sets that a session or an unsent reading names.
func (rec Change) DropUnusedLabels() {
	if len(rec.LabelSets) == 0 {
		return
	}
	used := map[string]bool{}
	for _, s := range rec.Sessions {
		used[s.Labels] = true
	}
	for _, u := range rec.Outbox {
		for _, e := range u.Entries {
			used[e.Labels] = true
		}
	}
	maps.DeleteFunc(rec.LabelSets, func(key string, _ events.Labels) bool { return !used[key] })
}
