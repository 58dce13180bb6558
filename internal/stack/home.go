package stack

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"syscall"
	"time"

	"github.com/sandmeter/sandmeter/internal/consumer/rollout"
	"github.com/sandmeter/sandmeter/internal/providers/registry"
	"github.com/sandmeter/sandmeter/internal/streams"
)

// Home is a user's data directory. It has one folder for stand-ins and one for real providers.
type Home string

const (
	standInsFolder = "stand-ins"
	liveFolder     = "live"
	runningFile    = "running.json"
)

// FindHome gives dir or, if that is empty, the user's default. It creates nothing.
func FindHome(dir string) (Home, error) {
	if dir == "" {
		data := os.Getenv("XDG_DATA_HOME")
		if !filepath.IsAbs(data) {
			home, err := os.UserHomeDir()
			if err != nil {
				return "", fmt.Errorf("%w; set SANDMETER_HOME to a folder for Sandmeter's data", err)
			}
			data = filepath.Join(home, ".local", "share")
		}
		dir = filepath.Join(data, "sandmeter")
	}
	dir, err := filepath.Abs(dir)
	return Home(dir), err
}

func (h Home) folder(standIns bool) string {
	if standIns {
		return filepath.Join(string(h), standInsFolder)
	}
	return filepath.Join(string(h), liveFolder)
}

// enter waits its turn to start, join, leave or stop a stack, so that nobody finds one half way.
func (h Home) enter(ctx context.Context) (leave func(), err error) {
	if err := os.MkdirAll(string(h), 0o700); err != nil {
		return nil, fmt.Errorf("%w; set SANDMETER_HOME to a folder that you can write to", err)
	}
	door, err := lock(ctx, filepath.Join(string(h), "door"), syscall.LOCK_EX)
	if err != nil {
		return nil, err
	}
	return func() { _ = door.Close() }, nil
}

// Running is how to reach a stack. It holds the stack's own secrets, and never a real provider's key.
type Running struct {
	PID        int      `json:"pid"`
	Dir        string   `json:"dir"`
	Providers  []string `json:"providers"`
	Deployment string   `json:"deployment"`
	NATSURL    string   `json:"nats_url"`
	// The ledger, the page and the endpoints are absent from a stack that only serves commands.
	DatabaseURL string `json:"database_url,omitempty"`
	FinanceURL  string `json:"finance_url,omitempty"`
	MetricsURL  string `json:"metrics_url,omitempty"`
	// StandIns is nil on real providers.
	StandIns *StandInSettings `json:"stand_ins,omitempty"`

	WorkspaceStore string `json:"workspace_store,omitempty"`
}

// StandInSettings reach a stack's stand-ins.
type StandInSettings struct {
	registry.Settings
	Rollout   rollout.Config `json:"rollout"`
	OutageURL string         `json:"outage_url,omitempty"`
}

// NATS is the settings of a connection to the stack.
func (r *Running) NATS() streams.Config { return streams.Config{URL: r.NATSURL, Replicas: 1} }

// Up gives the running `sandmeter up`, or nil.
func (h Home) Up() (*Running, error) {
	for _, standIns := range []bool{false, true} {
		r, err := runningIn(h.folder(standIns))
		if err != nil || r != nil && r.DatabaseURL != "" {
			return r, err
		}
	}
	return nil, nil
}

// runningIn believes the file only while its writer holds a lock on it. After a
// crash its ports may be anybody's, and must not be sent the token.
func runningIn(dir string) (*Running, error) {
	file, err := os.Open(filepath.Join(dir, runningFile))
	if errors.Is(err, fs.ErrNotExist) {
		return nil, nil
	}
	if err != nil {
		return nil, err
	}
	defer func() { _ = file.Close() }()
	if stale, err := tryLock(file, syscall.LOCK_SH); stale || err != nil {
		return nil, err
	}
	var raw json.RawMessage
	if err := json.NewDecoder(file).Decode(&raw); err != nil {
		return nil, fmt.Errorf("read %s: %w", file.Name(), err)
	}
	return streams.Decode[Running](raw)
}

// announce lets others find the stack until withdraw is called or this process ends.
func announce(r *Running) (withdraw func(), err error) {
	raw, err := streams.Encode(r)
	if err != nil {
		return nil, err
	}
	path := filepath.Join(r.Dir, runningFile)
	file, err := replace(path, raw)
	if err != nil {
		return nil, err
	}
	return func() { _, _ = os.Remove(path), file.Close() }, nil
}

// replace writes a private file wholly or not at all, and returns it locked.
func replace(path string, content []byte) (*os.File, error) {
	file, err := os.CreateTemp(filepath.Dir(path), ".next-")
	if err != nil {
		return nil, err
	}
	_, err = file.Write(content)
	if err = errors.Join(err, file.Sync(), syscall.Flock(int(file.Fd()), syscall.LOCK_EX)); err == nil {
		err = os.Rename(file.Name(), path)
	}
	if err != nil {
		return nil, errors.Join(err, file.Close(), os.Remove(file.Name()))
	}
	return file, nil
}

func writePrivate(path string, content []byte) error {
	file, err := replace(path, content)
	if err != nil {
		return err
	}
	return file.Close()
}

// lock waits for a lock, which lasts until the file is closed.
func lock(ctx context.Context, path string, how int) (*os.File, error) {
	file, err := os.OpenFile(path, os.O_CREATE|os.O_RDWR, 0o600)
	if err != nil {
		return nil, fmt.Errorf("%w; set SANDMETER_HOME to a folder that you can write to", err)
	}
	for {
		got, err := tryLock(file, how)
		if got {
			return file, nil
		}
		if err == nil {
			select {
			case <-time.After(20 * time.Millisecond):
				continue
			case <-ctx.Done():
				err = fmt.Errorf("wait for the sandmeter that holds %s: %w", path, ctx.Err())
			}
		}
		return nil, errors.Join(err, file.Close())
	}
}

func tryLock(file *os.File, how int) (got bool, err error) {
	switch err := syscall.Flock(int(file.Fd()), how|syscall.LOCK_NB); {
	case errors.Is(err, syscall.EWOULDBLOCK):
		return false, nil
	case err != nil:
		return false, fmt.Errorf("lock %s: %w", file.Name(), err)
	}
	return true, nil
}
