//go:build slow

package faulttest

import (
	"context"
	"fmt"
	"math/rand/v2"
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
	backup := fmt.Sprintf("backup_%x", rand.Uint64())
	run := func(sql string) {
		var err error
		// Postgres may be down, or end the statement to break a deadlock with a settler.
		if !inTime(func() bool {
			ctx, cancel := context.WithTimeout(context.Background(), testenv.Patience)
			defer cancel()
			_, err = w.DB().Exec(ctx, strings.ReplaceAll(sql, "@backup", backup))
			return err == nil
		}) {
			w.t.Errorf("the backup or its restore keeps failing: %v", err)
		}
	}
	run(takeBackup)
	taken, position := time.Now(), w.ledgerPosition()
	time.Sleep(f.lasts)
	until(busy, func() bool { return w.ledgerPosition() > position })
	defer w.history.note(f, time.Now(), "to "+w.clock(taken))
	run(restoreBackup)
}

// The backup is made in SQL, since a downloaded Postgres has no pg_dump.
const (
	takeBackup = `
		SET TRANSACTION ISOLATION LEVEL REPEATABLE READ;
		DROP SCHEMA IF EXISTS @backup CASCADE;
		CREATE SCHEMA @backup;
		DO $$ DECLARE name text; BEGIN
			FOR name IN SELECT tablename FROM pg_tables WHERE schemaname = 'ledger' LOOP
				EXECUTE format('CREATE TABLE @backup.%1$I AS TABLE ledger.%1$I', name);
			END LOOP;
		END $$`
	restoreBackup = `
		SET LOCAL session_replication_role = replica;
		LOCK ledger.schema_migrations, ledger.stream_position;
		DO $$ DECLARE name text; columns text; BEGIN
			FOR name, columns IN
				SELECT table_name, string_agg(quote_ident(column_name), ', ') FROM information_schema.columns
				WHERE table_schema = 'ledger' AND is_generated = 'NEVER' AND table_name IN (SELECT tablename FROM pg_tables WHERE schemaname = '@backup')
				GROUP BY table_name
			LOOP
				EXECUTE format('TRUNCATE ledger.%1$I; INSERT INTO ledger.%1$I (%2$s) OVERRIDING SYSTEM VALUE SELECT %2$s FROM @backup.%1$I', name, columns);
			END LOOP;
		END $$`
)
