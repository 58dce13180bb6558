package stack

import (
	"bytes"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"syscall"
	"time"

	"github.com/sandmeter/sandmeter/internal/streams"
)

// Commands that find no `up` share one stack, so that they have one sandbox and
// one usage stream between them. It is a process of its own, since the command
// that started it may be the first to end. Each command holds a shared lock on
// guestsFile, and the stack stops as soon as it can take that lock for itself.
// It has no Postgres: the next `up` settles its charges.
const (
	guestsFile   = "guests"
	farewellFile = "left-running.json"
	// HostVerb is the argument with which this program must call [Host].
	HostVerb = "host-stack"
)

// Stay is a command's use of a stack.
type Stay struct {
	*Running
	home Home
	// guest is nil for a stack that `up` runs.
	guest *os.File
}

// Join uses the running `up`, or else the stack that commands share, which it starts if need be.
func Join(ctx context.Context, cfg Config) (*Stay, error) {
	leave, err := cfg.Home.enter(ctx)
	if err != nil {
		return nil, err
	}
	defer leave()
	stay := &Stay{home: cfg.Home}
	if stay.Running, err = cfg.Home.Up(); stay.Running != nil || err != nil {
		return stay, err
	}
	dir := cfg.Home.folder(cfg.onStandIns())
	if err := os.MkdirAll(dir, 0o700); err != nil {
		return nil, err
	}
	if stay.guest, err = lock(ctx, filepath.Join(dir, guestsFile), syscall.LOCK_SH); err != nil {
		return nil, err
	}
	if stay.Running, err = runningIn(dir); stay.Running == nil && err == nil {
		stay.Running, err = spawnHost(cfg, dir)
	}
	if err != nil {
		return nil, errors.Join(err, stay.guest.Close())
	}
	return stay, nil
}

// spawnHost waits for the host to close its output, which it does when it is up or has failed.
func spawnHost(cfg Config, dir string) (*Running, error) {
	self, selfErr := os.Executable()
	settings, settingsErr := json.Marshal(cfg)
	if err := errors.Join(selfErr, settingsErr); err != nil {
		return nil, err
	}
	cmd := exec.Command(self, HostVerb)
	// Settings go by pipe, as they hold keys. A session of its own keeps a terminal's signals from it.
	cmd.Stdin, cmd.SysProcAttr = bytes.NewReader(settings), &syscall.SysProcAttr{Setsid: true}
	output, err := cmd.StdoutPipe()
	if err == nil {
		err = cmd.Start()
	}
	if err != nil {
		return nil, fmt.Errorf("start the stack: %w", err)
	}
	complaint, _ := io.ReadAll(output)
	if running, err := runningIn(dir); running != nil || err != nil {
		return running, err
	}
	if err := cmd.Wait(); len(complaint) == 0 {
		return nil, errors.Join(errors.New("the stack ended as it started; `sandmeter up` shows why"), err)
	}
	return nil, errors.New(strings.TrimSpace(string(complaint)))
}

// Leave ends the stay. The last command to leave a shared stack waits for it to
// stop, and is given the real sandboxes that still run.
func (s *Stay) Leave(ctx context.Context) ([]LeftRunning, error) {
	if s.guest == nil {
		return nil, nil
	}
	defer func() { _ = s.guest.Close() }()
	ctx, cancel := context.WithTimeout(context.WithoutCancel(ctx), 4*windDownLimit)
	defer cancel()
	leave, err := s.home.enter(ctx)
	if err != nil {
		return nil, err
	}
	defer leave()
	// A failed upgrade drops our lock, so the host may get in; then even a shared lock is refused.
	last, err := tryLock(s.guest, syscall.LOCK_EX)
	if !last && err == nil {
		var others bool
		if others, err = tryLock(s.guest, syscall.LOCK_SH); others {
			return nil, syscall.Flock(int(s.guest.Fd()), syscall.LOCK_UN)
		}
	}
	if err = errors.Join(err, syscall.Flock(int(s.guest.Fd()), syscall.LOCK_UN)); err != nil {
		return nil, err
	}
	ended, err := lock(ctx, filepath.Join(s.Dir, "lock"), syscall.LOCK_SH)
	if err != nil {
		return nil, err
	}
	defer func() { _ = ended.Close() }()
	awaitExit(s.PID)
	raw, err := os.ReadFile(filepath.Join(s.Dir, farewellFile))
	if errors.Is(err, fs.ErrNotExist) {
		return nil, fmt.Errorf("the stack did not stop in good order, so sandboxes may still run; see %s", s.LogFile())
	}
	left, decodeErr := streams.Decode[[]LeftRunning](raw)
	if left == nil {
		return nil, errors.Join(err, decodeErr)
	}
	return *left, nil
}

// awaitExit sees out a process that is about to end, whether or not it is our child.
func awaitExit(pid int) {
	_, _ = syscall.Wait4(pid, nil, 0, nil)
	// One that nobody reaps seems to live for ever.
	for deadline := time.Now().Add(time.Second); syscall.Kill(pid, 0) == nil && time.Now().Before(deadline); {
		time.Sleep(5 * time.Millisecond)
	}
}

// Host runs the shared stack until its last command has left, or ctx ends. It
// reads its Config from settings. It writes a failure to start to report, and closes that.
func Host(ctx context.Context, settings io.Reader, report io.WriteCloser) error {
	var cfg Config
	var s *Stack
	err := json.NewDecoder(settings).Decode(&cfg)
	if err == nil {
		// Nobody will be here later to pause a sandbox, and nobody scrapes a stack that lasts one command.
		cfg.Consumer.IdlePauseAfter, cfg.Consumer.HTTPAddr = min(cfg.Consumer.IdlePauseAfter, soonestPause), ""
		_ = os.Remove(filepath.Join(cfg.Home.folder(cfg.onStandIns()), farewellFile)) // there may be none
		s, err = start(ctx, cfg, false)
	}
	if err != nil {
		fmt.Fprintln(report, err)
		return err
	}
	_ = report.Close()
	if alone, err := lock(ctx, filepath.Join(s.Dir, guestsFile), syscall.LOCK_EX); err == nil {
		defer func() { _ = alone.Close() }()
	}
	s.withdraw()
	ctx, cancel := context.WithTimeout(context.WithoutCancel(ctx), 2*windDownLimit)
	defer cancel()
	if err = s.leaveFarewell(ctx); err != nil {
		s.Log.Error("the stack did not stop in good order", "error", err)
	}
	return errors.Join(err, s.close())
}

func (s *Stack) leaveFarewell(ctx context.Context) error {
	left, err := s.windDown(ctx)
	if err != nil {
		return err
	}
	raw, err := streams.Encode(new(append([]LeftRunning{}, left...)))
	if err != nil {
		return err
	}
	return writePrivate(filepath.Join(s.Dir, farewellFile), raw)
}
