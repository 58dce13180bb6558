package ops

import "testing"

func TestSizeIsReadAsWritten(t *testing.T) {
	for text, want := range map[string]Size{"0": 0, "1025": 1025, "64MiB": 64 << 20, "4 gib": 4 << 30, "5GB": 5e9, "12kB": 12000, "7B": 7} {
		var got, again Size
		if err := got.UnmarshalText([]byte(text)); err != nil || got != want {
			t.Errorf("%q gave %d, %v; want %d", text, got, err, want)
		}
		if err := again.UnmarshalText([]byte(got.String())); err != nil || again != want {
			t.Errorf("%d is written %q, which reads as %d, %v", want, got, again, err)
		}
	}
	for _, text := range []string{"", "MiB", "-1", "1.5GiB", "64M", "1e6", "9999999999TiB", "99999999999999999999"} {
		if err := new(Size).UnmarshalText([]byte(text)); err == nil {
			t.Errorf("%q was taken for a size", text)
		}
	}
}
