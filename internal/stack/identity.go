package stack

import (
	"crypto/rand"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"strings"

	"github.com/sandmeter/sandmeter/internal/streams"
)

// identity is what stays the same from one start of a stack to the next.
type identity struct {
	Token string `json:"token"`
	// Deployment is generated, because two deployments of one name on one account would meter each other's sandboxes.
	Deployment string `json:"deployment"`
	Ports      Ports  `json:"ports"`
}

// Ports are a stack's loopback ports. Zero means the last one used if it is free, and otherwise any.
type Ports struct {
	NATS     int `json:"nats,omitempty" name:"nats-port" placeholder:"PORT" help:"Port of NATS. By default a free one, the same from run to run."`
	Postgres int `json:"postgres,omitempty" name:"postgres-port" placeholder:"PORT" help:"Port of Postgres, likewise."`
	Web      int `json:"web,omitempty" name:"web-port" placeholder:"PORT" help:"Port of the finance page, likewise."`
	Metrics  int `json:"metrics,omitempty" kong:"-"`
}

func identityFile(dir string) string { return filepath.Join(dir, "stack.json") }

func loadIdentity(dir string) (*identity, error) {
	raw, err := os.ReadFile(identityFile(dir))
	if err != nil && !errors.Is(err, fs.ErrNotExist) {
		return nil, err
	}
	id, err := streams.Decode[identity](raw)
	if err == nil && id != nil && (id.Token == "" || id.Deployment == "") {
		err = errors.New("it lacks a token or a deployment")
	}
	if err != nil {
		return nil, fmt.Errorf("read %s (remove it to get a new token and keep the data): %w", identityFile(dir), err)
	}
	if id == nil {
		id = &identity{Token: rand.Text(), Deployment: "local-" + strings.ToLower(rand.Text()[:10])}
	}
	return id, nil
}

func (id *identity) save(dir string) error {
	raw, err := streams.Encode(id)
	if err != nil {
		return err
	}
	return writePrivate(identityFile(dir), raw)
}
