package store

import (
	"context"
	"crypto/sha256"
	"encoding/base64"

	lru "github.com/hashicorp/golang-lru/v2"

	"github.com/sandmeter/sandmeter/internal/consumer/state"
	"github.com/sandmeter/sandmeter/internal/events"
	"github.com/sandmeter/sandmeter/internal/streams"
)

const labelsPrefix = "labels."

// Labels finds the label sets of sessions. A set lives in its user's record for as long
// as a charge can name it. One that does not fit there, or whose session has lapsed and
// left the record, is in a bucket whose keys expire.
type Labels struct {
	bucket *streams.Bucket
	// legacy is where the first release kept every set, for ever. It is only read.
	legacy *streams.Bucket
	cache  *lru.Cache[string, events.Labels]
}

// LabelsKey names a label set by its content. It is "" for an empty one.
func LabelsKey(labels events.Labels) string {
	if len(labels) == 0 {
		return ""
	}
	raw, _ := streams.Encode(&labels) // a map of strings always encodes
	return digest(raw)
}

func digest(raw []byte) string {
	sum := sha256.Sum256(raw)
	return base64.RawURLEncoding.EncodeToString(sum[:18])
}

// Keep is called in the change that opens a session, with the labels that its acquire gave.
func (s *Labels) Keep(ctx context.Context, rec state.Change, session *state.Session, given events.Labels) (err error) {
	if session.Labels == "" || rec.LabelSets[session.Labels] != nil {
		return nil
	}
	labels := given
	if LabelsKey(given) != session.Labels {
		// It opened before, and keeps the labels that it had then.
		if labels, err = s.Load(ctx, rec.Record, session.Labels); labels == nil {
			return err
		}
	}
	if rec.KeepLabels(session.Labels, labels) {
		return nil
	}
	return streams.Save(ctx, s.bucket, labelsPrefix+session.Labels, &labels)
}

// Refresh stores a session's labels outside its record, for as long as the bucket keeps a key.
func (s *Labels) Refresh(ctx context.Context, record *state.Record, session *state.Session) error {
	labels, err := s.Load(ctx, record, session.Labels)
	if labels == nil {
		return err
	}
	return streams.Save(ctx, s.bucket, labelsPrefix+session.Labels, &labels)
}

// Load gives no labels if they are lost: a charge must not wait for them.
func (s *Labels) Load(ctx context.Context, record *state.Record, key string) (events.Labels, error) {
	if labels := record.LabelSets[key]; labels != nil || key == "" {
		return labels, nil
	}
	if labels, ok := s.cache.Get(key); ok {
		return labels, nil
	}
	for _, bucket := range []*streams.Bucket{s.bucket, s.legacy} {
		labels, err := streams.Load[events.Labels](ctx, bucket, labelsPrefix+key)
		if err != nil {
			return nil, err
		}
		if labels != nil {
			s.cache.Add(key, *labels)
			return *labels, nil
		}
	}
	return nil, nil
}
