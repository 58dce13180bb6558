// Package reserve reserves loopback ports and data directories for the embedded
// servers. A claim is an open descriptor, so it ends with its process and never goes stale.
package reserve

import (
	"errors"
	"fmt"
	"math/rand/v2"
	"net"
	"os"
	"path/filepath"
	"strconv"
	"syscall"
	"time"
)

// Host is the only address on which the embedded servers listen.
const Host = "127.0.0.1"

// Addr is the loopback address of a port.
func Addr(port int) string { return net.JoinHostPort(Host, strconv.Itoa(port)) }

// Port returns want or, if that is 0, a free TCP port that no other caller on
// this machine is given until release is called.
//
// The port lies below the range from which the kernel numbers outgoing
// connections, so it is still free when a stopped server wants it back.
func Port(want int) (port int, release func(), err error) {
	if want < 0 || want > 65535 {
		return 0, nil, fmt.Errorf("the port must be 1 to 65535, or 0 for a free one, got %d", want)
	}
	if want != 0 {
		return want, func() {}, nil
	}
	const first, count = 15000, 15000
	for range 100 {
		port = first + rand.IntN(count)
		// The UDP port of the same number is the token: holding it leaves TCP to the server.
		var token net.PacketConn
		if token, err = net.ListenPacket("udp", Addr(port)); err != nil {
			continue
		}
		if err = vacant(port); err == nil {
			return port, func() { _ = token.Close() }, nil
		}
		_ = token.Close()
	}
	return 0, nil, fmt.Errorf("find a free loopback port: %w", err)
}

// PortAgain is Port(0), but gives the port of an earlier run if nothing listens there now.
func PortAgain(earlier int) (port int, release func(), err error) {
	if earlier != 0 {
		if token, err := net.ListenPacket("udp", Addr(earlier)); err == nil {
			// The earlier run's closed connections linger, and are no obstacle to a server.
			if vacant(earlier, syscall.SO_REUSEADDR) == nil {
				return earlier, func() { _ = token.Close() }, nil
			}
			_ = token.Close()
		}
	}
	return Port(0)
}

// AwaitVacant gives a port that was just closed a few seconds to come free. A
// child that another goroutine has forked holds its listener until it executes.
func AwaitVacant(port int) {
	for deadline := time.Now().Add(5 * time.Second); vacant(port, syscall.SO_REUSEADDR) != nil && time.Now().Before(deadline); {
		time.Sleep(5 * time.Millisecond)
	}
}

// vacant binds without listening. A listener could be inherited by a child that
// another goroutine is forking, and would keep the port busy for a moment after Close.
func vacant(port int, options ...int) error {
	syscall.ForkLock.RLock()
	defer syscall.ForkLock.RUnlock()
	fd, err := syscall.Socket(syscall.AF_INET, syscall.SOCK_STREAM, 0)
	if err != nil {
		return err
	}
	for _, option := range options {
		err = errors.Join(err, syscall.SetsockoptInt(fd, syscall.SOL_SOCKET, option, 1))
	}
	return errors.Join(err, syscall.Bind(fd, &syscall.SockaddrInet4{Port: port, Addr: [4]byte{127, 0, 0, 1}}), syscall.Close(fd))
}

// ErrInUse means that another server has the directory.
var ErrInUse = errors.New("in use by another server; stop that one, or choose another directory")

// Dir creates dir if it is missing and locks it until the returned file is
// closed, here and in every child that inherited it.
func Dir(dir string) (*os.File, error) {
	if dir == "" {
		return nil, errors.New("no data directory was given")
	}
	if err := os.MkdirAll(dir, 0o700); err != nil {
		return nil, err
	}
	lock, err := os.OpenFile(filepath.Join(dir, "lock"), os.O_CREATE|os.O_RDONLY, 0o600)
	if err != nil {
		return nil, err
	}
	// The server of an owner that has just been killed needs a moment to follow it.
	for deadline := time.Now().Add(3 * time.Second); ; time.Sleep(20 * time.Millisecond) {
		err = syscall.Flock(int(lock.Fd()), syscall.LOCK_EX|syscall.LOCK_NB)
		if err == nil {
			return lock, nil
		}
		if !errors.Is(err, syscall.EWOULDBLOCK) {
			return nil, errors.Join(fmt.Errorf("lock %s: %w", dir, err), lock.Close())
		}
		if time.Now().After(deadline) {
			return nil, errors.Join(fmt.Errorf("%s is %w", dir, ErrInUse), lock.Close())
		}
	}
}
