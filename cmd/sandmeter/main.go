// Command sandmeter runs Sandmeter on one machine, uses its sandboxes from a
// terminal, and checks a deployment. It is the only program that embeds a NATS
// server and the providers' stand-ins.
package main

import (
	"os"

	"github.com/sandmeter/sandmeter/internal/cli"
)

func main() { os.Exit(cli.Main(os.Args[1:])) }
