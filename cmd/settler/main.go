// Command settler reads the usage stream into the Postgres ledger. Its verbs
// rebuild, archive and report on that ledger.
package main

import "github.com/sandmeter/sandmeter/internal/settler"

func main() { settler.Main() }
