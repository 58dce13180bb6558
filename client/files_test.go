package client_test

import (
	"bytes"
	"context"
	"crypto/sha256"
	"fmt"
	"io"
	"math/rand/v2"
	"strings"
	"testing"
	"testing/iotest"

	"github.com/sandmeter/sandmeter/client"
	"github.com/sandmeter/sandmeter/internal/events"
)

const piece = events.MaxFileChunk

func noise(size int) io.Reader { return io.LimitReader(rand.NewChaCha8([32]byte{1}), int64(size)) }

func roundTrip(t *testing.T, s *client.Session, name string, size int) {
	t.Helper()
	var sent, got bytes.Buffer
	up, err := s.Upload(within(t), name, io.TeeReader(noise(size), &sent))
	check(t, err)
	down, err := s.Download(within(t), name, &got)
	check(t, err)
	if up != int64(size) || down != up || !bytes.Equal(got.Bytes(), sent.Bytes()) {
		t.Fatalf("of %d bytes, %d went up and %d came down, or they differ", size, up, down)
	}
}

func files(t *testing.T, c *client.Client) {
	s := acquire(t, c, client.SessionOptions{Provider: client.E2B})
	const name = "-it's $(a) 文\n"
	for _, size := range []int{5*piece + 1, 2 * piece, piece, 1, 0} {
		roundTrip(t, s, "new dir/"+name, size)
	}
	list, err := s.List(within(t), "new dir")
	if err != nil || len(list) != 1 || list[0].Name != name {
		t.Fatalf("the folder holds %+v, %v", list, err)
	}
	check(t, s.Remove(within(t), "new dir"))
	_, err = s.Download(within(t), "new dir/"+name, io.Discard)
	wantErr(t, err, client.ErrNotFound)

	shell(t, s, "touch real; chmod 750 real; ln -s real link")
	sum := sha256.New()
	_, err = s.Upload(within(t), "~/link", io.TeeReader(noise(piece+1), sum))
	check(t, err)
	equal(t, "the link's target", shell(t, s, "stat -c %a real; sha256sum real"), fmt.Sprintf("750\n%x  real\n", sum.Sum(nil)))

	var status strings.Builder
	_, err = s.Download(within(t), "/proc/self/status", &status)
	if err != nil || !strings.HasPrefix(status.String(), "Name:") {
		t.Fatalf("a file with no size gave %q, %v", status.String(), err)
	}
}

func failedUpload(t *testing.T, c *client.Client) {
	s := acquire(t, c, client.SessionOptions{})
	shell(t, s, "mkdir -p d/folder; echo old >d/f")
	for _, size := range []int{10, 2*piece + 10} {
		_, err := s.Upload(within(t), "d/f", io.MultiReader(noise(size), iotest.ErrReader(io.ErrUnexpectedEOF)))
		wantErr(t, err, io.ErrUnexpectedEOF)
		_, err = s.Upload(within(t), "d/folder", noise(size))
		wantErr(t, err, client.ErrInvalidCommand)
	}
	ctx, cancel := context.WithCancel(within(t))
	defer cancel()
	giveUp := readerFunc(func([]byte) (int, error) {
		cancel()
		return 0, io.EOF
	})
	_, err := s.Upload(ctx, "d/f", io.MultiReader(noise(3*piece), giveUp, noise(piece)))
	wantErr(t, err, context.Canceled)
	equal(t, "what is left", shell(t, s, "cd d; cat f; find . | sort"), "old\n.\n./f\n./folder\n")
}

func changedDownload(t *testing.T, c *client.Client) {
	s := acquire(t, c, client.SessionOptions{})
	shell(t, s, "head -c 2M /dev/zero >f")
	_, err := s.Download(within(t), "f", writerFunc(func(p []byte) (int, error) {
		shell(t, s, "truncate -s 600K f")
		return len(p), nil
	}))
	wantErr(t, err, client.ErrFileChanged)
}

func TestUploadStaysOnOneSandbox(t *testing.T) {
	t.Parallel()
	r, c := deployment(t)
	s := acquire(t, c, client.SessionOptions{Provider: client.E2B})
	lose := readerFunc(func([]byte) (int, error) {
		check(t, r.E2B.Kill(s.Sandbox().ID))
		return 0, io.EOF
	})
	_, err := s.Upload(within(t), "d/f", io.MultiReader(noise(piece), lose, noise(piece)))
	wantErr(t, err, client.ErrSandboxChanged)
	_, err = s.List(within(t), "d")
	wantErr(t, err, client.ErrNotFound)
}
