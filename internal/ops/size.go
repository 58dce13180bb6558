package ops

import (
	"fmt"
	"math"
	"strconv"
	"strings"
)

// Size is a setting in bytes, written as a whole number with an optional unit: 1048576, 64MiB or 5GB.
type Size int64

// The binary units.
const (
	KiB Size = 1 << (10 * (iota + 1))
	MiB
	GiB
	TiB
)

// units is in the order in which [Size.String] prefers them.
var units = []struct {
	name string
	size Size
}{{"TiB", TiB}, {"GiB", GiB}, {"MiB", MiB}, {"KiB", KiB}, {"TB", 1e12}, {"GB", 1e9}, {"MB", 1e6}, {"kB", 1e3}, {"B", 1}, {"", 1}}

// UnmarshalText implements encoding.TextUnmarshaler.
func (s *Size) UnmarshalText(text []byte) error {
	written := strings.TrimSpace(string(text))
	suffix := strings.TrimLeft(written, "0123456789")
	count, err := strconv.ParseInt(strings.TrimSuffix(written, suffix), 10, 64)
	for _, unit := range units {
		if err == nil && strings.EqualFold(strings.TrimSpace(suffix), unit.name) && count <= math.MaxInt64/int64(unit.size) {
			*s = Size(count) * unit.size
			return nil
		}
	}
	return fmt.Errorf("%q is not a size; write a whole number of bytes, or one with a unit, such as 64MiB", text)
}

// MarshalText implements encoding.TextMarshaler, so that settings can be passed on as JSON.
func (s Size) MarshalText() ([]byte, error) { return []byte(s.String()), nil }

// String gives the exact size, in a form that UnmarshalText reads.
func (s Size) String() string {
	for _, unit := range units {
		if s != 0 && s%unit.size == 0 {
			return fmt.Sprintf("%d%s", int64(s/unit.size), unit.name)
		}
	}
	return "0B"
}

// About gives the size rounded, for a message: "1.5 MiB".
func (s Size) About() string {
	for _, unit := range units[:4] {
		if s >= unit.size {
			return fmt.Sprintf("%.1f %s", float64(s)/float64(unit.size), unit.name)
		}
	}
	return fmt.Sprintf("%d bytes", int64(s))
}
