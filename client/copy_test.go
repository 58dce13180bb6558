package client_test

import (
	"bytes"
	"fmt"
	"io"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"testing"

	"github.com/sandmeter/sandmeter/client"
)

// describeTree is a shell line that prints all that a copy must keep.
const describeTree = `find . -mindepth 1 \( -type f -printf '%p %m %Ts %s\n' -o -printf '%p %y %l\n' \) | LC_ALL=C sort | od -c | cksum; cat big | cksum`

func local(t *testing.T, dir, line string) string {
	t.Helper()
	cmd := exec.CommandContext(t.Context(), "bash", "-ec", line)
	cmd.Dir = dir
	out, err := cmd.CombinedOutput()
	if err != nil {
		t.Fatalf("%s: %v\n%s", line, err, out)
	}
	return string(out)
}

func folders(t *testing.T, c *client.Client) {
	s, source, back := acquire(t, c, client.SessionOptions{}), t.TempDir(), filepath.Join(t.TempDir(), "new")
	local(t, source, `umask 022; mkdir -p a/b empty; head -c 1200K /dev/urandom >big; echo x >a/b/run; chmod 700 a/b/run; touch -d 2020-01-02 a/b/run
		touch ./-rf $'caf\xe9\n' "it's \$(a)" `+strings.Repeat("n", 200)+`; ln -s ../big a/link; ln -s nowhere dangling; mkfifo pipe`)
	var done, total int64
	progress := client.CopyOptions{Progress: func(d, n int64) { done, total = d, n }}
	const remote = "~/-it's here/x"
	up, err := s.UploadPath(within(t), source, remote, progress)
	check(t, err)
	equal(t, "the upload", fmt.Sprint(up, done, total), "{6 1228802 [pipe]} 1228802 1228802")
	want := local(t, source, "rm pipe; "+describeTree)
	equal(t, "the tree in the sandbox", shell(t, s, `cd ./-it*/x; `+describeTree), want)

	shell(t, s, "cd ./-it*/x; ln -s /etc out")
	down, err := s.DownloadPath(within(t), remote, back, progress)
	check(t, err)
	equal(t, "the download", fmt.Sprint(down, done == total), "{6 1228802 [out]} true")
	equal(t, "the tree that came back", local(t, back, describeTree), want)
	equal(t, "the archives left", shell(t, s, "ls -A .cache"), "")

	folder, err := os.Open(filepath.Join(source, "a", "b"))
	check(t, err)
	defer func() { check(t, folder.Close()) }()
	_, err = s.Upload(within(t), "b", folder)
	check(t, err)
	shell(t, s, "ln b/run b/again")
	_, err = s.Download(within(t), "b", folder)
	check(t, err)
	equal(t, "the hard link", local(t, folder.Name(), "stat -c %h again"), "2\n")

	_, err = s.UploadPath(within(t), folder.Name(), "b/run", client.CopyOptions{})
	wantErr(t, err, client.ErrInvalidCommand)
	_, err = s.DownloadPath(within(t), "absent", back+"/big", client.CopyOptions{})
	wantErr(t, err, client.ErrNotFound)
}

func largeFileKeepsItsLinks(t *testing.T, c *client.Client) {
	s := acquire(t, c, client.SessionOptions{})
	shell(t, s, "touch f; ln f g")
	_, err := s.WriteFile(within(t), "f", noise(piece+1), 0o500)
	check(t, err)
	equal(t, "its other name", shell(t, s, "stat -c '%s %a' g; ls -A | grep -c upload || true"), "524289 500\n0\n")
}

func largeFileKeepsItsGroup(t *testing.T, c *client.Client) {
	s := acquire(t, c, client.SessionOptions{})
	// Root may give a file to any group, and another account only to one of its own.
	group := shell(t, s, "touch f; for g in $(id -G) 1; do chgrp $g f; done; stat -c %g f")
	_, err := s.Upload(within(t), "f", noise(piece+1))
	check(t, err)
	equal(t, "its size and group", shell(t, s, "stat -c '%s %g' f"), "524289 "+group)
}

func growingDownload(t *testing.T, c *client.Client) {
	s := acquire(t, c, client.SessionOptions{})
	shell(t, s, "head -c 600K /dev/zero >log")
	var got bytes.Buffer
	_, err := s.Download(within(t), "log", io.MultiWriter(&got, writerFunc(func(p []byte) (int, error) {
		shell(t, s, "head -c 1M /dev/urandom >>log")
		return len(p), nil
	})))
	check(t, err)
	equal(t, "that it has the bytes first seen", bytes.Equal(got.Bytes(), make([]byte, 600<<10)), true)
}
