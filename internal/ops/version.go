package ops

import (
	"fmt"
	"runtime/debug"

	"github.com/alecthomas/kong"
)

// version is for a build that has no repository to read it from. Set it with the linker's -X.
var version string

// Version is the module's version, which Go takes from the tag or the commit that it builds.
func Version() string {
	if version != "" {
		return version
	}
	if info, ok := debug.ReadBuildInfo(); ok && info.Main.Version != "" {
		return info.Main.Version
	}
	return "(devel)"
}

// VersionFlag gives a program --version.
type VersionFlag struct {
	Version printVersion `help:"Print the version and exit."`
}

type printVersion bool

// BeforeReset runs before any setting is read, so that a bad one does not stand in the way.
func (printVersion) BeforeReset(app *kong.Kong) error {
	fmt.Fprintln(app.Stdout, app.Model.Name, Version())
	app.Exit(0)
	return nil
}
