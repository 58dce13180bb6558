package events

import (
	"crypto/sha256"
	"encoding/hex"
)

// Finance may publish only one token below financePrefix. Tokens that are not an
// adjustment's own ID have a tilde, which [ValidID] refuses.
const (
	financePrefix = UsagePrefix + "adjustment."
	// FinanceSubjects matches everything that finance posts.
	FinanceSubjects = financePrefix + "*"
	// CommitSubject holds every [CommitEvent].
	CommitSubject = financePrefix + "~commit"
	// CloseSubject holds every [CloseEvent].
	CloseSubject = financePrefix + "~close"
	// AcceptanceSubject holds every [AcceptanceEvent].
	AcceptanceSubject = financePrefix + "~acceptance"
	// ImportSubject holds the empty messages that begin or end an import when no event can carry that header.
	ImportSubject = financePrefix + "~import"
)

// Headers in the usage stream.
const (
	// HeaderBookedAt holds, in RFC 3339, when an imported event first entered a usage stream.
	HeaderBookedAt = "Sandmeter-Booked-At"
	// HeaderBatch marks an event as staged: it counts only once a [Commit] names its batch.
	HeaderBatch = "Sandmeter-Batch"
	// HeaderImportBegins is on an import's first event: its ID, and the first and last times that it concerns.
	HeaderImportBegins = "Sandmeter-Import-Begins"
	// HeaderImportEnds is on an import's last event, and holds its ID.
	HeaderImportEnds = "Sandmeter-Import-Ends"
)

// AdjustmentSubject holds one of finance's adjustments. An ID that is free text is hashed.
func AdjustmentSubject(id string) string {
	if ValidID(id) {
		return financePrefix + id
	}
	sum := sha256.Sum256([]byte(id))
	return financePrefix + "~" + hex.EncodeToString(sum[:16])
}
