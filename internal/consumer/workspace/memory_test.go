package workspace

import (
	"slices"
	"testing"
	"testing/synctest"
)

func TestLargeJobsWaitOnlyForTheirOwnPool(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		m, admitted := newMemory(), make(chan string, 8)
		begin := func(userID string, awaited bool, size int64, want ...string) *reservation {
			t.Helper()
			r := new(reservation)
			go func() {
				if m.grow(t.Context(), r, userID, awaited, size) == nil {
					admitted <- userID
				}
			}()
			synctest.Wait()
			var got []string
			for len(admitted) > 0 {
				got = append(got, <-admitted)
			}
			if !slices.Equal(got, want) {
				t.Errorf("after %s asked, %q were admitted, want %q", userID, got, want)
			}
			return r
		}
		largest := memoryFor(1<<30, 1<<40)
		begin("background", false, backgroundPool, "background")
		begin("more background", false, lightJob+1)
		awaited := begin("awaited", true, largest, "awaited")
		begin("largest background", false, largest)
		begin("light", false, lightJob, "light")
		awaited.release()
		if next := <-admitted; next != "largest background" {
			t.Errorf("%s was admitted next", next)
		}
	})
}
