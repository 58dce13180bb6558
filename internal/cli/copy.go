package cli

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"os"
	"path"
	"path/filepath"
	"strings"

	"github.com/dustin/go-humanize/english"

	"github.com/sandmeter/sandmeter/client"
)

// maxSkipped is how many of the files that were left out are named.
const maxSkipped = 20

type copyVerb struct {
	sessionFlags
	Recursive bool   `group:"Options" short:"r" help:"Copy a folder, with all that is in it."`
	Source    string `arg:"" help:"What to copy. A path in the sandbox is written :path."`
	Target    string `arg:"" help:"Where to. If that is a folder, the copy goes into it."`
}

func (copyVerb) Help() string {
	return `It finds or starts a stack as "run" does. One of the two paths is in the sandbox, where a relative one starts at home.

    sandmeter cp notes.txt :
    sandmeter cp -r ./project :work
    sandmeter cp -r :work/dist .`
}

func (v copyVerb) Run(ctx context.Context) error {
	options, err := v.options()
	if err = errors.Join(err, v.check()); err != nil {
		return exit{exitUsage, err}
	}
	transfer := v.download
	if inSandbox(v.Target) {
		// Looked at before anything is started or charged.
		info, err := os.Stat(v.Source)
		if err != nil {
			return err
		}
		if info.IsDir() && !v.Recursive {
			return v.needsRecursive()
		}
		transfer = v.upload
	}
	return v.inSession(ctx, options, func(ctx context.Context, session *client.Session) error {
		bar := newProgress("copying")
		copied, err := transfer(ctx, session, client.CopyOptions{Progress: bar.show})
		if bar.clear(); err == nil {
			noteCopied(copied)
		}
		return err
	})
}

func (v copyVerb) check() error {
	switch {
	case v.Source == "" || v.Target == "" || inSandbox(v.Source) == inSandbox(v.Target):
		return errors.New("one path must be on this machine and the other in the sandbox, as in: sandmeter cp notes.txt :notes.txt")
	case !argumentsAreText():
		return errors.New("a path is not UTF-8; copy the folder that holds it")
	}
	return nil
}

func (v copyVerb) needsRecursive() error { return fmt.Errorf("%s is a folder; -r copies it", v.Source) }

func inSandbox(arg string) bool { return strings.HasPrefix(arg, ":") }

func sandboxPath(arg string) string { return cmp.Or(arg[1:], ".") }

func (v copyVerb) upload(ctx context.Context, session *client.Session, o client.CopyOptions) (client.Copied, error) {
	target := sandboxPath(v.Target)
	folder, err := isSandboxFolder(ctx, session, target)
	if err != nil && !errors.Is(err, client.ErrNotFound) {
		return client.Copied{}, err
	}
	if folder || strings.HasSuffix(target, "/") {
		target = strings.TrimSuffix(target, "/") + "/" + nameInside(filepath.ToSlash(v.Source))
	}
	return session.UploadPath(ctx, v.Source, target, o)
}

func (v copyVerb) download(ctx context.Context, session *client.Session, o client.CopyOptions) (client.Copied, error) {
	source, target := sandboxPath(v.Source), v.Target
	if info, err := os.Stat(target); (err == nil && info.IsDir()) || strings.HasSuffix(target, "/") {
		target += "/" + nameInside(source)
	}
	if !v.Recursive {
		if folder, err := isSandboxFolder(ctx, session, source); err != nil || folder {
			return client.Copied{}, cmp.Or(err, v.needsRecursive())
		}
	}
	return session.DownloadPath(ctx, source, target, o)
}

// nameInside is what a source is called inside a target folder. As with cp, "folder/." stands for its contents.
func nameInside(source string) string {
	if name := path.Base(source); name != ".." && name != "/" && strings.TrimRight(source, "/") != "~" {
		return name
	}
	return "."
}

func isSandboxFolder(ctx context.Context, session *client.Session, name string) (bool, error) {
	_, err := session.List(ctx, name)
	switch {
	case err == nil || errors.Is(err, client.ErrListTruncated):
		return true, nil
	case errors.Is(err, client.ErrInvalidCommand): // a file, or else the copy will say what is wrong
		return false, nil
	}
	return false, err
}

func noteCopied(copied client.Copied) {
	note("copied %s, %s", english.Plural(copied.Files, "file", ""), size(copied.Bytes))
	if len(copied.Skipped) > 0 {
		note("left out %d, since special files and links that lead out of a downloaded folder are not copied: %q",
			len(copied.Skipped), copied.Skipped[:min(len(copied.Skipped), maxSkipped)])
	}
}
