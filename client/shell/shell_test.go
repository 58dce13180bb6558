package shell_test

import (
	"os/exec"
	"strings"
	"testing"

	"github.com/sandmeter/sandmeter/client/shell"
)

func TestWordsArriveAsTheyAre(t *testing.T) {
	words := []string{"", "a b", "it's", "''", `"\`, "$(id)`id`", "*", "~", "a\nb", "#", "文\xff"}
	want := "[" + strings.Join(words, "][") + "]"
	for _, program := range []string{"sh", "bash"} {
		got, err := exec.CommandContext(t.Context(), program, "-c", "printf '[%s]' "+shell.Join(words...)).Output()
		if err != nil || string(got) != want {
			t.Errorf("%s printed %q, %v; want %q", program, got, err, want)
		}
	}
}
