package ratesfile_test

import (
	"os"
	"path/filepath"
	"strings"
	"testing"
	"time"

	"golang.org/x/text/encoding/unicode"

	"github.com/sandmeter/sandmeter/internal/meter"
	"github.com/sandmeter/sandmeter/internal/meter/ratesfile"
)

const cleanRatesFile = `[
{"provider":"miosa","from":"2026-01-01","vcpu_hour_usd":"0.027216","gib_hour_usd":"0.0087075"},
{"provider":"miosa","from":"2026-06-01T12:00:00Z","vcpu_hour_usd":"0.03","gib_hour_usd":"0"}
]
`

func loadRatesText(t *testing.T, text string) (meter.Rates, error) {
	t.Helper()
	name := "rates.json"
	if strings.Contains(text, ";") {
		name = "rates.csv"
	}
	path := filepath.Join(t.TempDir(), name)
	if err := os.WriteFile(path, []byte(text), 0o600); err != nil {
		t.Fatal(err)
	}
	return ratesfile.Load(path, []string{"e2b", "miosa"})
}

func TestRatesFilesAsPeopleSaveThem(t *testing.T) {
	t.Parallel()
	utf16, err := unicode.UTF16(unicode.LittleEndian, unicode.UseBOM).NewEncoder().String(cleanRatesFile)
	if err != nil {
		t.Fatal(err)
	}
	with := func(pairs ...string) string { return strings.NewReplacer(pairs...).Replace(cleanRatesFile) }
	for name, text := range map[string]string{
		"clean":           cleanRatesFile,
		"byte-order mark": "\uFEFF" + cleanRatesFile,
		"UTF-16":          utf16,
		"CRLF and blanks": with("\n", "\r\n\r\n"),
		"numbers":         with(`"0.027216"`, "0.027216", `"0.0087075"`, "8.7075e-3", `"0"`, "0"),
		"capitals":        with(`"miosa"`, `" MIOSA "`, `"from"`, `"From"`),
		"slashes":         with("2026-01-01", "2026/01/01"),
		"another zone":    with("12:00:00Z", "14:00:00+02:00"),
		"a spreadsheet":   "Rates\r\nProvider;From;vCPU hour USD;GiB hour USD;Agreed by\r\nMIOSA;01.01.2026;0,027216;$0,0087075;x\r\nmiosa;2026-06-01T12:00:00Z;0,03;0;\r\n",
		"a note":          with(`"provider"`, `"note":"contract of May","provider"`),
	} {
		rates, err := loadRatesText(t, text)
		if err != nil {
			t.Errorf("%s: %v", name, err)
			continue
		}
		change := time.Date(2026, 6, 1, 12, 0, 0, 0, time.UTC)
		for at, want := range map[time.Time]string{change.Add(-time.Millisecond): "0.089262", change: "0.06"} {
			if rate, ok := rates.At("miosa", at); !ok || rate.PerHour(2, 4096).String() != want {
				t.Errorf("%s: an hour at %v costs %v, want %s", name, at, rate.PerHour(2, 4096), want)
			}
		}
	}
}

func TestBadRatesFilesAreRefusedNamingTheEntry(t *testing.T) {
	t.Parallel()
	for _, c := range []struct{ old, new, want string }{
		{`"0.03"`, `-0.03`, `entry 2 (miosa): vcpu_hour_usd is "-0.03", but a price cannot be negative`},
		{`,"gib_hour_usd":"0"`, ``, `entry 2 (miosa): gib_hour_usd is missing`},
		{`"0.03"`, `null`, `entry 2 (miosa): vcpu_hour_usd is missing`},
		{`"0.03"`, `"0,03"`, `entry 2 (miosa): vcpu_hour_usd is "0,03"`},
		{`"0.03"`, `1e999999999`, `entry 2 (miosa): vcpu_hour_usd is "1e999999999"`},
		{`2026-06-01T12:00:00Z`, `2026-01-01`, `entry 2 (miosa from 2026-01-01) overlaps entry 1`},
		{`2026-06-01T12:00:00Z`, `06/01/2026`, `entry 2 (miosa): from is "06/01/2026"`},
		{`12:00:00Z`, `12:00:00`, `a time with its zone`},
		{`"miosa"`, `"mioza"`, `entry 1: provider is "mioza", but must be e2b or miosa`},
		{`"0"`, `"0","to":"2026-07-01"`, `entry 2 (miosa): "to" is not one of`},
		{`"0"`, `"0","gib_hour_usd":"1"`, `entry 2: "gib_hour_usd" is given twice`},
		{`"0"}`, `"0",}`, `line 3 is not valid JSON`},
		{`[`, `[7,`, `entry 1: it must be an object`},
		{cleanRatesFile, "provider;from;vcpu_hour_usd;gib_hour_usd\nmiosa;06/01/2026;1;1", `row 2: from is "06/01/2026", but could be 2026-01-06 or 2026-06-01`},
		{cleanRatesFile, "provider;from;to;vcpu_hour_usd;gib_hour_usd\nmiosa;2026-01-01;2026-02-01;1;1", `row 2: a rate has no end date`},
		{cleanRatesFile, `[]`, `a list of one or more rates`},
		{cleanRatesFile, `{}`, `a list of one or more rates`},
		{cleanRatesFile, ``, `a list of one or more rates`},
	} {
		_, err := loadRatesText(t, strings.Replace(cleanRatesFile, c.old, c.new, 1))
		if err == nil || !strings.Contains(err.Error(), c.want) {
			t.Errorf("with %s: got %v, want %s", c.new, err, c.want)
		}
	}
}
