package standin

import (
	"encoding/json"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"slices"
	"time"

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

func (c *cloud) stateFile() string { return filepath.Join(c.dir, "state.json") }

// load reads what an earlier stand-in saved. If that one crashed, what it was
// running counts as paused at its last save.
func (c *cloud) load() error {
	if !c.options.Persist {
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
	var sandboxes []*sandbox
	for _, saved := range state.Sandboxes {
		sb := c.provider.blank()
		err = errors.Join(err, json.Unmarshal(saved, sb), json.Unmarshal(saved, sb.Own))
		sandboxes = append(sandboxes, sb)
	}
	if err != nil {
		return fmt.Errorf("read %s (remove its folder to start without those sandboxes): %w", c.stateFile(), err)
	}
	c.mu.Lock()
	defer c.unlock()
	c.key = state.Key
	for _, sb := range sandboxes {
		sb.machine = c.machineOf(sb.ID)
		c.register(sb)
	}
	for _, sb := range c.all {
		if sb.State != StateDestroyed {
			sb.machine.Recover()
			sb.machine.Want(machine.Frozen)
		}
		c.powerOff(sb, state.Saved)
	}
	return nil
}

// keepSaving saves now, to show that it can, and from then on until Close.
func (c *cloud) keepSaving() error {
	if !c.options.Persist {
		return nil
	}
	if err := c.save(); err != nil {
		return err
	}
	c.work.Go(func() {
		for sleep(c.ctx, saveInterval) {
			c.mu.Lock()
			stale := c.changes > 0 || c.inState[StateRunning] > 0
			c.mu.Unlock()
			if stale {
				_ = c.save() // Close saves again, and reports a failure
			}
		}
	})
	return nil
}

func (c *cloud) save() error {
	c.mu.Lock()
	defer c.mu.Unlock()
	return c.saveLocked()
}

func (c *cloud) saveLocked() error {
	state := savedState{Version: stateVersion, Saved: time.Now(), Key: c.key}
	for _, sb := range c.all {
		state.Sandboxes = append(state.Sandboxes, sb.stored())
	}
	data := encode(state)
	c.changes = 0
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
func (sb *sandbox) stored() json.RawMessage {
	shared, own := encode(sb), encode(sb.Own)
	if string(own) == "{}" {
		return shared
	}
	return slices.Concat(shared[:len(shared)-1], []byte(","), own[1:])
}
