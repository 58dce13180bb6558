package guest

import "strings"

// place gives where an epoch's spool is: "set" for $SANDMETER_SPOOL, "var" for
// the folder under /var/tmp, or "home". Epochs from before the spool left the
// home begin with no place, and give "", which also means ~/.sandmeter.
func place(epoch string) string {
	switch first, _, _ := strings.Cut(epoch, "-"); first {
	case "set", "var", "home":
		return first
	}
	return ""
}
