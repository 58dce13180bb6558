package cloud

import (
	"encoding/json"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"slices"
	"time"

	"github.com/sandmeter/sandmeter/internal/stack/standin"
	"github.com/sandmeter/sandmeter/internal/stack/standin/loopback"
	"github.com/sandmeter/sandmeter/internal/stack/standin/machine"
)

const (
	stateVersion = 1
	// saveInterval bounds what a crash forgets. A new sandbox is saved as soon as it has started.
	saveInterval = 500 * time.Millisecond
)

type savedState struct {
	Version   int               `json:"version"`
	Saved     time.Time         `json:"saved"`
	Key       string            `json:"key"`
	Sandboxes []json.RawMessage `json:"sandboxes"`
}

func (c *Cloud) stateFile() string { return filepath.Join(c.Dir, "state.json") }

// Load reads what an earlier stand-in saved. If that one crashed, what it was
// running counts as paused at its last save.
func (c *Cloud) Load() error {
	if !c.Options.Persist {
		return nil
	}
	data, err := os.ReadFile(c.stateFile())
	if errors.Is(err, fs.ErrNotExist) {
		return nil
	}
	var state savedState
	if err == nil {
		err = json.Unmarshal(data, &state)
	}
	if err == nil && state.Version != stateVersion {
		err = fmt.Errorf("it has version %d, and this program reads version %d", state.Version, stateVersion)
	}
	var sandboxes []*Record
	for _, saved := range state.Sandboxes {
		sb := c.provider.Blank()
		err = errors.Join(err, json.Unmarshal(saved, sb), json.Unmarshal(saved, sb.Own))
		sandboxes = append(sandboxes, sb)
	}
	if err != nil {
		return fmt.Errorf("read %s (remove its folder to start without those sandboxes): %w", c.stateFile(), err)
	}
	c.Mu.Lock()
	defer c.Unlock()
	c.APIKey = state.Key
	for _, sb := range sandboxes {
		sb.Machine = c.machineOf(sb.ID)
		c.register(sb)
	}
	for _, sb := range c.All {
		if sb.State != standin.StateDestroyed {
			sb.Machine.Recover()
			sb.Machine.Want(machine.Frozen)
		}
		c.powerOff(sb, state.Saved)
	}
	return nil
}

// KeepSaving saves now, to show that it can, and from then on until Close.
func (c *Cloud) KeepSaving() error {
	if !c.Options.Persist {
		return nil
	}
	if err := c.save(); err != nil {
		return err
	}
	c.Work.Go(func() {
		for loopback.Sleep(c.Ctx, saveInterval) {
			c.Mu.Lock()
			stale := c.Changes > 0 || c.InState[standin.StateRunning] > 0
			c.Mu.Unlock()
			if stale {
				_ = c.save() // Close saves again, and reports a failure
			}
		}
	})
	return nil
}

func (c *Cloud) save() error {
	c.Mu.Lock()
	defer c.Mu.Unlock()
	return c.saveLocked()
}

func (c *Cloud) saveLocked() error {
	state := savedState{Version: stateVersion, Saved: time.Now(), Key: c.APIKey}
	for _, sb := range c.All {
		state.Sandboxes = append(state.Sandboxes, sb.stored())
	}
	data := loopback.Encode(state)
	c.Changes = 0
	next := c.stateFile() + ".next"
	f, err := os.OpenFile(next, os.O_WRONLY|os.O_CREATE|os.O_TRUNC, 0o600)
	if err == nil {
		_, err = f.Write(data)
		err = errors.Join(err, f.Sync(), f.Close())
	}
	if err == nil {
		err = os.Rename(next, c.stateFile())
	}
	if err != nil {
		return fmt.Errorf("save the stand-in's sandboxes: %w", err)
	}
	return nil
}

// stored is one JSON object with the sandbox's fields and its provider's own.
func (sb *Record) stored() json.RawMessage {
	shared, own := loopback.Encode(sb), loopback.Encode(sb.Own)
	if string(own) == "{}" {
		return shared
	}
	return slices.Concat(shared[:len(shared)-1], []byte(","), own[1:])
}
