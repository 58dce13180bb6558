package commands

import (
	"context"
	"errors"
	"slices"
	"testing"
	"time"

	"github.com/sandmeter/sandmeter/internal/streams"
)

const mib = 1 << 20

var noon = time.Date(2026, 12, 1, 12, 0, 0, 0, time.UTC)

// storeAll stores results of 1 MiB for as long as the user may, and gives their number.
func storeAll(s *resultSpace, user string, now time.Time) (stored int) {
	for p := s.promise(user); p.add(mib); stored++ {
		p.end(mib, now)
	}
	return stored
}

func TestResultsStopAtTheUsersShareUntilTheyExpire(t *testing.T) {
	s := newResultSpace()
	measure := func(used int64, now time.Time) {
		s.beginMeasuring()(streams.Use{Bytes: used * mib, Limit: 1000 * mib}, now)
	}
	measure(0, noon)
	if heavy, next := storeAll(s, "heavy", noon), storeAll(s, "next", noon); heavy != 810 || next != 45 {
		t.Fatalf("stored %d and %d MiB, want 810 and 45", heavy, next)
	}
	if s.mayRefuse("light") {
		t.Fatal("a light user was refused on bytes that have yet to be measured")
	}
	if measure(855, noon); s.mayRefuse("heavy") || !s.mayRefuse("light") || s.exhausted() {
		t.Fatal("with half of the reserve gone, only a heavy user's commands should wait")
	}
	// Other consumers have stored some too.
	if measure(900, noon); storeAll(s, "light", noon) != 0 || !s.exhausted() || !s.mayRefuse("light") {
		t.Fatal("at 90% everybody should be refused")
	}
	if measure(950, noon); s.mayRefuse("light") {
		t.Fatal("at 95% everybody should wait")
	}
	if measure(850, noon.Add(23*time.Hour)); storeAll(s, "heavy", noon) != 0 {
		t.Fatal("the heavy user took from the reserve while their results were still kept")
	}
	if measure(850, noon.Add(26*time.Hour)); len(s.held) != 0 || storeAll(s, "heavy", noon) != 25 {
		t.Fatalf("a day later the users still hold %v", s.held)
	}
}

func TestResultsOnTheirWayLeaveTheReserveAlone(t *testing.T) {
	s := newResultSpace()
	s.beginMeasuring()(streams.Use{Limit: 1000 * mib}, noon)
	if !s.promise("heavy").add(800 * mib) {
		t.Fatal("refused in an empty store")
	}
	// They are stored, and their handlers have yet to say so.
	s.beginMeasuring()(streams.Use{Bytes: 800 * mib, Limit: 1000 * mib}, noon)
	if s.promise("heavy").add(mib) || !s.promise("light").add(mib) {
		t.Fatal("only the light user should find room")
	}
}

func TestHeaviestUsersOldestOutputGoesFirst(t *testing.T) {
	var purged []string
	var purgeErr error
	now := noon
	s := &outputSpace{users: map[string]*printed{}, now: func() time.Time { return now }, use: streams.Use{Limit: 100 * mib}}
	s.purge = func(_ context.Context, subject string, _ uint64) error {
		purged = append(purged, subject)
		return purgeErr
	}
	var seq uint64
	emit := func(user string, subjects ...string) {
		for _, subject := range subjects {
			s.makeRoom(t.Context(), user)
			seq++
			s.stored(user, 9*mib, outputRun{subject: subject, last: seq, bytes: 9 * mib})
		}
	}
	want := func(subjects ...string) {
		t.Helper()
		if !slices.Equal(purged, subjects) {
			t.Fatalf("purged %v, want %v", purged, subjects)
		}
		purged = nil
	}
	emit("light", "oldest")
	emit("heavy", "a", "b", "c", "d", "e", "f", "g", "h")
	want()
	emit("heavy", "i")
	want("a", "b")

	// A user who has stopped printing makes room for others too.
	emit("another", "newest")
	want()
	if err := s.measure(t.Context(), func() (streams.Space, error) { return streams.Space{Output: s.use}, nil }); err != nil {
		t.Fatal(err)
	}
	want("c", "d")

	purgeErr = errors.New("not permitted")
	emit("heavy", "j", "k", "l", "m")
	want("e")
	now = now.Add(purgeRetry + time.Second)
	emit("heavy", "n")
	want("e")
}
