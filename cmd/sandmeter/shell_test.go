package main

import (
	"os"
	"os/exec"
	"reflect"
	"strings"
	"sync"
	"syscall"
	"testing"

	"github.com/creack/pty"
	"golang.org/x/term"

	"github.com/sandmeter/sandmeter/internal/test/testenv"
)

// window is a `sandmeter shell` on a pseudo-terminal.
type window struct {
	*machine
	cmd           *exec.Cmd
	keyboard, tty *os.File
	cooked        *term.State
	ended         chan struct{}

	mu     sync.Mutex
	screen strings.Builder
}

func (d *machine) shell(args ...string) *window {
	w := &window{machine: d, cmd: exec.Command(d.binary, append([]string{"shell"}, args...)...), ended: make(chan struct{})}
	var err error
	w.keyboard, w.tty, err = pty.Open()
	d.must(err)
	w.resize(100, 30)
	w.cooked = w.mode()
	w.cmd.Env, w.cmd.Stdin, w.cmd.Stdout, w.cmd.Stderr = d.env, w.tty, w.tty, w.tty
	w.cmd.SysProcAttr = &syscall.SysProcAttr{Setsid: true, Setctty: true}
	d.must(w.cmd.Start())
	var wg sync.WaitGroup
	wg.Go(func() { _ = w.cmd.Wait(); close(w.ended) })
	wg.Go(func() {
		for buf := make([]byte, 4096); ; {
			n, err := w.keyboard.Read(buf)
			w.mu.Lock()
			w.screen.Write(buf[:n])
			w.mu.Unlock()
			if err != nil {
				return
			}
		}
	})
	d.Cleanup(func() {
		_, _ = w.cmd.Process.Kill(), w.tty.Close()
		wg.Wait()
		if _ = w.keyboard.Close(); d.Failed() {
			d.Logf("the terminal showed:\n%s", w.screen.String())
		}
	})
	testenv.Eventually(d, "raw mode", func() bool { return !reflect.DeepEqual(w.mode(), w.cooked) })
	return w
}

func (w *window) mode() *term.State {
	state, err := term.GetState(int(w.tty.Fd()))
	w.must(err)
	return state
}

func (w *window) resize(cols, rows uint16) {
	w.must(pty.Setsize(w.keyboard, &pty.Winsize{Cols: cols, Rows: rows}))
}

func (w *window) press(keys string) {
	_, err := w.keyboard.WriteString(keys)
	w.must(err)
}

func (w *window) see(text string) {
	w.Helper()
	testenv.Eventually(w, "the terminal to show "+text, func() bool {
		w.mu.Lock()
		defer w.mu.Unlock()
		return strings.Contains(w.screen.String(), text)
	})
}

func (w *window) leaves(code int) {
	w.Helper()
	w.see("sandmeter: cost $")
	testenv.Eventually(w, "the shell to end", func() bool {
		select {
		case <-w.ended:
			return true
		default:
			return false
		}
	})
	if got := w.cmd.ProcessState.ExitCode(); got != code {
		w.Errorf("exit code %d, want %d", got, code)
	}
	if !reflect.DeepEqual(w.mode(), w.cooked) {
		w.Error("the terminal was left in raw mode")
	}
}

func TestShell(t *testing.T) {
	for _, provider := range []string{"miosa", "e2b"} {
		t.Run(provider, func(t *testing.T) {
			d, _ := deployed(t)
			w := d.shell("--provider", provider, "--env", "GREETING=hello")
			w.press(`echo $GREETING $(stty size); until [ "$(stty size)" = "40 120" ]; do sleep 0.05; done; echo resized$((1+1)) >note; tail -f note` + "\r")
			w.see("hello 30 100")
			w.resize(120, 40)
			w.see("resized2")
			w.press("\x03")
			w.see("^C")
			w.press("exit 5\r")
			w.leaves(5)
		})
	}
}

func TestShellRestoresTheTerminalHoweverItEnds(t *testing.T) {
	d, r := deployed(t)
	for _, c := range []struct {
		end  func(*window)
		code int
	}{
		{func(w *window) { w.must(w.cmd.Process.Signal(syscall.SIGTERM)) }, 143},
		{func(w *window) { w.must(w.cmd.Process.Signal(syscall.SIGHUP)) }, 129},
		{func(w *window) { w.press("\r~.") }, 125},
	} {
		w := d.shell()
		w.press("echo a~.$((1+1)); sleep 600\r")
		w.see("a~.2")
		c.end(w)
		w.leaves(c.code)
		testenv.Eventually(t, "the remote shell to end", func() bool {
			return r.MIOSA.Terminals() == 0 && len(r.MIOSA.Processes(r.MIOSA.Sandboxes()[0].ID)) == 0
		})
	}
}
