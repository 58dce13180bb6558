//go:build !linux

package machine

import (
	"errors"
	"os"
	"os/exec"
	"syscall"
)

const stopSignal, continueSignal = syscall.Signal(0), syscall.Signal(0)

// Supported says why this host cannot run processes.
func Supported() error {
	return errors.New("stand-in sandboxes need Linux; run this in a Linux container, or set a real provider's key")
}

func launch(*exec.Cmd, Spec, uint64) error                  { return Supported() }
func marked(uint64) []int                                   { return nil }
func describe(pid int) Live                                 { return Live{PID: pid} }
func openTerminal(Size) (master, slave *os.File, err error) { return nil, nil, Supported() }
func resize(*os.File, Size) error                           { return Supported() }
