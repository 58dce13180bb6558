package testenv

import (
	"os"
	"strings"
	"testing"
)

// shippedPassword is every user's.
const shippedPassword = "example"

// SetNATSPasswords gives the variables that deploy/nats.conf needs. Call it in TestMain.
func SetNATSPasswords() {
	for _, user := range []string{"AGENT", "CONSUMER", "SETTLER", "FINANCE", "IMPORTER"} {
		if err := os.Setenv("NATS_"+user+"_PASSWORD", shippedPassword); err != nil {
			panic(err)
		}
	}
}

// ShippedNATS starts a server on deploy/nats.conf, which is at path, and gives each user's URL. It needs [SetNATSPasswords].
func ShippedNATS(t testing.TB, path string) (urlOf func(user string) string) {
	t.Helper()
	url := NATS(t, ConfigFile(path)).URL()
	return func(user string) string { return strings.Replace(url, "//", "//"+user+":"+shippedPassword+"@", 1) }
}
