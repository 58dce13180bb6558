// Package shell puts text into a command line safely.
package shell

import "strings"

// Quote makes text one word, which any POSIX shell takes as it is: never as a keyword, an assignment or a pattern.
func Quote(text string) string { return "'" + strings.ReplaceAll(text, "'", `'\''`) + "'" }

// Join quotes each word, and puts spaces between them.
func Join(words ...string) string {
	quoted := make([]string, len(words))
	for i, word := range words {
		quoted[i] = Quote(word)
	}
	return strings.Join(quoted, " ")
}
