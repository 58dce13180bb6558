package guest_test

import (
	"context"
	"errors"
	"fmt"
	"io"
	"os"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/sandmeter/sandmeter/internal/guest"
	"github.com/sandmeter/sandmeter/internal/guest/wire"
	"github.com/sandmeter/sandmeter/internal/providers"
)

// writing is a change that writes "new" to the file named by its ID.
func (s *sandbox) writing(id string) guest.Change {
	return guest.Change{Ref: s.job(id, "").Ref, Path: id, Content: []byte("new")}
}

func TestChangeIsMadeOnceAndKeepsItsAnswer(t *testing.T) {
	s := setup(t)
	s.write("removed", "old")
	s.write("refused/f", "")
	removal := s.writing("removed")
	removal.Remove, removal.Content = true, nil
	for want, change := range map[string]guest.Change{"3 <nil>": s.writing("written"), "0 <nil>": removal, "is a directory": s.writing("refused")} {
		for _, call := range []func(context.Context, guest.Change) (int64, error){s.Change, s.FollowChange, s.Change} {
			if got := fmt.Sprint(call(s.ctx, change)); !strings.Contains(got, want) {
				t.Errorf("%s: got %q, want %q", change.ID, got, want)
			}
			if !s.exists(change.ID + ".seen") {
				s.shell(fmt.Sprintf("rm -rf %[1]s; printf later >%[1]s; touch %[1]s.seen", change.ID))
			}
		}
		equal(t, change.ID, s.read(change.ID), "later")
	}
}

func TestChangeAndFollowAgreeOnWhetherItWasMade(t *testing.T) {
	s := setup(t)
	var races sync.WaitGroup
	for i := range 12 {
		races.Go(func() {
			change, followed := s.writing(fmt.Sprint("f", i)), make(chan error, 1)
			races.Go(func() { _, err := s.FollowChange(s.ctx, change); followed <- err })
			time.Sleep(time.Duration(i) * 50 * time.Millisecond) // Spreads the changes around the tombstones.
			_, err := s.Change(s.ctx, change)
			want := guest.ErrCalledOff
			if followErr := <-followed; s.exists(change.Path) {
				is(t, errors.Join(err, followErr), nil)
			} else if !errors.Is(err, want) || !errors.Is(followErr, want) {
				t.Errorf("race %d wrote nothing, and gave %v and %v", i, err, followErr)
			}
		})
	}
	races.Wait()
}

func TestFollowWaitsForAChangeUnderWay(t *testing.T) {
	for _, killed := range []bool{false, true} {
		t.Run(fmt.Sprint("killed: ", killed), func(t *testing.T) {
			s := setup(t)
			s.replaceTool("dd", `touch ~/up; until [ -e ~/go ]; do sleep 0.02; done; PATH=/usr/bin:/bin exec dd "$@"`)
			ctx, kill := context.WithCancel(s.ctx)
			defer kill()
			s.before = func(c *providers.Command) error {
				if c.Env[wire.Prefix+"OP"] == wire.OpFollowChange {
					// Its first heartbeat shows that it waits.
					c.Stdout = io.MultiWriter(c.Stdout, writerFunc(func([]byte) {
						if killed {
							kill()
						} else {
							s.write("go", "")
						}
					}))
				}
				return nil
			}
			var writer sync.WaitGroup
			defer writer.Wait()
			writer.Go(func() { _, _ = s.Change(ctx, s.writing("f")) })
			s.await("the write is under way", func() bool { return s.exists("up") })
			size, err := s.FollowChange(s.ctx, s.writing("f"))
			if killed {
				is(t, err, guest.ErrLost)
				return
			}
			equal(t, "the answer and the file", fmt.Sprint(size, err, s.read("f")), "3 <nil>new")
		})
	}
}

func TestChangeThatMayHaveGoneWithoutAClaimIsNeverCalledOff(t *testing.T) {
	s := setup(t)
	older := s.writing("older")
	older.Ref = s.olderJob("older", "").Ref
	_, err := s.FollowChange(s.ctx, older)
	is(t, err, guest.ErrLost)

	s.before = noRoom
	removal := func(id string) guest.Change {
		s.write(id, "old")
		return guest.Change{Ref: s.job(id, "").Ref, Path: id, Remove: true}
	}
	calledOff, made := removal("kept"), removal("removed")
	_, err = s.FollowChange(s.ctx, calledOff)
	is(t, err, guest.ErrCalledOff)
	_, err = s.Change(s.ctx, made)
	must(t, err)
	_, err = s.Change(s.ctx, calledOff)
	is(t, err, guest.ErrCalledOff)
	equal(t, "kept and removed are there", fmt.Sprint(s.exists("kept"), s.exists("removed")), "true false")
	s.before = nil
	_, err = s.FollowChange(s.ctx, made)
	is(t, err, guest.ErrLost)
}

func TestChangeWhoseClaimWasRemovedIsLost(t *testing.T) {
	s := setup(t)
	_, err := s.Change(s.ctx, s.writing("f"))
	must(t, errors.Join(err, os.RemoveAll(s.spool)))
	_, err = s.FollowChange(s.ctx, s.writing("f"))
	is(t, err, guest.ErrLost)
	_, err = s.Change(s.ctx, s.writing("next"))
	must(t, err)
}
