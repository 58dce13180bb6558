package guest_test

import (
	"fmt"
	"os"
	"os/exec"
	"strings"
	"testing"

	"github.com/sandmeter/sandmeter/internal/guest"
)

var neededTools = []string{"base64", "cat", "chmod", "chown", "dd", "mkdir", "mv", "readlink", "realpath", "rm", "setsid", "stat", "timeout", "touch"}

// setupImage gives a sandbox whose only tools are bash and those that the guest says it needs.
func setupImage(t *testing.T) *sandbox {
	s := setup(t)
	s.write(".profile", "PATH=~/bin")
	must(t, os.Mkdir(s.home+"/bin", 0o755))
	for _, tool := range append([]string{"bash"}, neededTools...) {
		s.install(tool)
	}
	s.env = []string{"PATH=" + s.home + "/bin"}
	t.Cleanup(func() { s.env = nil })
	return s
}

func (s *sandbox) install(tool string) {
	path, err := exec.LookPath(tool)
	must(s.t, err)
	must(s.t, os.Symlink(path, s.home+"/bin/"+tool))
}

// eachOperation tries a command and the file operations, and tells check whether each had its effect.
func (s *sandbox) eachOperation(id string, check func(what string, err error, worked bool)) {
	got := &recorder{}
	_, err := s.Start(s.ctx, s.job(id, "echo hi"), got)
	check("exec", err, strings.Contains(got.text.String(), "hi\n"))
	s.write("d/f", "old")
	content, _, err := s.ReadFile(s.ctx, "d/f", 0, 9)
	check("read", err, string(content) == "old")
	files, _, err := s.ListFiles(s.ctx, "d")
	check("list", err, len(files) == 1)
	_, err = s.WriteFile(s.ctx, "d/f", []byte("new"), nil)
	check("write", err, s.read("d/f") == "new")
	err = s.RemoveFile(s.ctx, "d")
	check("remove", err, !s.exists("d"))
}

func TestNoOperationSucceedsForWantOfATool(t *testing.T) {
	s := setupImage(t)
	s.probe()
	for i, tool := range neededTools {
		must(t, os.Remove(s.home+"/bin/"+tool))
		_, err := s.Probe(s.ctx)
		is(t, err, guest.ErrUnfit)
		equal(t, fmt.Sprint(err, " names ", tool), strings.Contains(fmt.Sprint(err), "has no "+tool+";"), true)

		s.eachOperation(fmt.Sprint("c", i), func(what string, err error, worked bool) {
			if err != nil {
				invalid(t, err, "has no "+tool+",")
			} else if !worked {
				t.Errorf("%s did nothing without %s, and gave no error", what, tool)
			}
		})
		s.install(tool)
	}
}

func TestReducedToolsAreNamed(t *testing.T) {
	s := setupImage(t)
	s.probe()
	// These answer as BusyBox's do to an option that they lack.
	for _, tool := range []string{"setsid", "stat"} {
		must(t, os.Remove(s.home+"/bin/"+tool))
		s.write("bin/"+tool, "#!/bin/sh\necho unrecognized option >&2; exit 1")
	}
	_, err := s.Probe(s.ctx)
	is(t, err, guest.ErrUnfit)
	equal(t, fmt.Sprint(err, " names both"), strings.Contains(fmt.Sprint(err), "reduced setsid, stat,"), true)
	_, _, err = s.ListFiles(s.ctx, "~")
	invalid(t, err, "stat")
}

func TestProbeLooksForNamedTools(t *testing.T) {
	s := setupTools(t)
	s.write(".profile", "PATH=~/tools; exec /bin/sh\n")
	s.write("tools/g++", "#!/bin/sh\necho g++ 12.2.0")
	s.write("tools/mute", "#!/bin/sh\nexit 2")
	s.write("tools/unasked", "#!/bin/sh\necho 1.0")
	for range 2 {
		facts, err := s.ProbeTools(s.ctx, []string{"g++", "mute", "absent"})
		must(t, err)
		equal(t, "tools", fmt.Sprint(facts.Tools), "map[g++:12.2.0 mute:unknown]")
	}
}
