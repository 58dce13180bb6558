package faulttest

import (
	"context"
	"fmt"
	"math/rand/v2"
	"os/exec"
	"path/filepath"
	"strings"
	"syscall"
	"time"

	"github.com/sandmeter/sandmeter/internal/test/testenv"
)

// processFaults is one round of what happens to our own programs and servers.
func processFaults(rng *rand.Rand) []fault {
	one := func(names []string) []string { return []string{names[rng.IntN(len(names))]} }
	down := func() time.Duration { return between(rng, 0, 1500*time.Millisecond) }
	frozen := func() time.Duration { return between(rng, ackWait*5/4, 2*ackWait) }
	return []fault{
		{kind: "consumer killed", targets: one(consumers), lasts: down(), strike: restart(syscall.SIGKILL)},
		{kind: "consumer killed", targets: one(consumers), lasts: down(), strike: restart(syscall.SIGKILL)},
		{kind: "consumer stopped", targets: one(consumers), lasts: down(), strike: restart(syscall.SIGTERM)},
		{kind: "consumer frozen", targets: one(consumers), lasts: frozen(), strike: freeze},
		{kind: "consumer frozen", targets: one(consumers), lasts: frozen(), strike: freeze},
		{kind: "every consumer killed", targets: consumers, lasts: between(rng, 2*time.Second, 4*time.Second), strike: blackout},
		{kind: "settler killed", targets: one(settlers), lasts: down(), strike: restart(syscall.SIGKILL)},
		{kind: "settler stopped", targets: one(settlers), lasts: down(), strike: restart(syscall.SIGTERM)},
		{kind: "settler frozen", targets: one(settlers), lasts: 2 * frozen(), strike: freeze},
		{kind: "NATS killed", targets: []string{natsServer}, lasts: down(), strike: restart(syscall.SIGKILL)},
		{kind: "Postgres restarted", targets: []string{postgres}, lasts: down(), strike: restartPostgres((*testenv.PostgresServer).Stop)},
		{kind: "Postgres crashed", targets: []string{postgres}, lasts: down(), strike: restartPostgres((*testenv.PostgresServer).Crash)},
		{kind: "ledger restored", targets: []string{postgres}, lasts: meterInterval + down(), strike: restoreLedger},
	}
}

func restart(sig syscall.Signal) func(context.Context, *world, fault) {
	return func(_ context.Context, w *world, f fault) {
		p := w.programs[f.targets[0]]
		defer w.history.note(f, time.Now(), p.name)
		p.stop(sig)
		time.Sleep(f.lasts)
		p.start()
	}
}

func freeze(_ context.Context, w *world, f fault) {
	p := w.programs[f.targets[0]]
	defer w.history.note(f, time.Now(), p.name)
	p.signal(syscall.SIGSTOP)
	time.Sleep(f.lasts)
	p.signal(syscall.SIGCONT)
}

// blackout has the providers pause, wake and kill sandboxes while no consumer
// is there to see it. The kill also takes the sandbox's own record of what it
// started, so that only the journal stands between a command and a second run.
func blackout(busy context.Context, w *world, f fault) {
	until(busy, func() bool { return len(w.busyHomes()) > 3 })
	began := time.Now()
	for _, name := range f.targets {
		w.programs[name].stop(syscall.SIGKILL)
	}
	time.Sleep(f.lasts / 4)
	var done []string
	try := func(c *cloud, m mishap) bool {
		id := w.befall(c, m, f.pick)
		if id != "" {
			done = append(done, fmt.Sprintf("%s %s at %s", m.name, id, w.clock(time.Now())))
		}
		return id != ""
	}
	if first := f.pick % 2; !try(w.clouds[first], killed) {
		try(w.clouds[1-first], killed)
	}
	for _, c := range w.clouds {
		try(c, woken)
		try(c, paused)
	}
	time.Sleep(f.lasts * 3 / 4)
	for _, name := range f.targets {
		w.programs[name].start()
	}
	w.history.note(f, began, strings.Join(done, ", "))
}

func restartPostgres(stop func(*testenv.PostgresServer)) func(context.Context, *world, fault) {
	return func(_ context.Context, w *world, f fault) {
		defer w.history.note(f, time.Now(), "")
		stop(w.postgres)
		time.Sleep(f.lasts)
		w.postgres.Start()
	}
}

// restoreLedger puts an older backup back under the running settlers. Their
// connections survive it, so only the ledger's position tells them what happened.
func restoreLedger(busy context.Context, w *world, f fault) {
	backup := filepath.Join(w.t.TempDir(), "ledger.dump")
	run := func(program string, args ...string) {
		var output []byte
		// Postgres may end either program to break a deadlock with a settler.
		if !inTime(func() bool {
			ctx, cancel := context.WithTimeout(context.Background(), testenv.Patience)
			defer cancel()
			var err error
			output, err = exec.CommandContext(ctx, w.postgres.Bin(program), append(args, "--dbname", w.postgres.URL())...).CombinedOutput()
			return err == nil
		}) {
			w.t.Errorf("%s keeps failing: %s", program, output)
		}
	}
	run("pg_dump", "--format=custom", "--compress=0", "--file", backup)
	taken, position := time.Now(), w.ledgerPosition()
	time.Sleep(f.lasts)
	until(busy, func() bool { return w.ledgerPosition() > position })
	defer w.history.note(f, time.Now(), "to "+w.clock(taken))
	run("pg_restore", "--clean", "--single-transaction", backup)
}
