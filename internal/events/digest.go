package events

import (
	"crypto/sha256"
	"encoding/base64"
)

// HeaderDigest is on a result and on each output message, and holds the [Digest]
// of the command that they belong to. A repeat gets no answer of its own, so
// this is how its sender tells its own stored result from another command's.
const HeaderDigest = "Sandmeter-Digest"

// Digest identifies a command by its op and its body as [Marshal] writes it.
func Digest(op Op, body []byte) string {
	sum := sha256.New()
	sum.Write([]byte(op + " "))
	sum.Write(body)
	return base64.RawURLEncoding.EncodeToString(sum.Sum(nil)[:18])
}
