package events

import "encoding/json"

// FlagProperties are person properties for the rollout flag. Each value is
// JSON that PostHog interprets and we only pass on.
type FlagProperties map[string]json.RawMessage
