package cli

import (
	"strings"
	"testing"
	"time"
)

func TestProgressIsShownOnlyForALongCopy(t *testing.T) {
	var out strings.Builder
	bar := newProgress("copying")
	bar.w, bar.terminal = &out, false
	for _, seconds := range []int64{0, 2, 3, 8} {
		bar.now = func() time.Time { return bar.began.Add(time.Duration(seconds) * time.Second) }
		bar.show(seconds<<20, 8<<20)
	}
	want := "sandmeter: copying: 2.0 MiB of 8.0 MiB (25%), 1.0 MiB/s\nsandmeter: copying: 8.0 MiB of 8.0 MiB (100%), 1.0 MiB/s\n"
	if out.String() != want {
		t.Fatalf("got:\n%s", out.String())
	}
}
