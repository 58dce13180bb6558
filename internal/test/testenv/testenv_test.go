package testenv_test

import (
	"context"
	"errors"
	"os"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/jackc/pgx/v5"
	"github.com/nats-io/nats.go/jetstream"

	"github.com/sandmeter/sandmeter/internal/test/testenv"
)

func TestMain(m *testing.M) { testenv.Main(m, testenv.CheckLeaks()) }

func execute(t *testing.T, url, sql string) {
	t.Helper()
	conn, err := pgx.Connect(t.Context(), url)
	if err != nil {
		t.Fatal(err)
	}
	if _, err = conn.Exec(t.Context(), sql); errors.Join(err, conn.Close(t.Context())) != nil {
		t.Fatalf("%s: %v", sql, err)
	}
}

func TestEachDatabaseIsEmpty(t *testing.T) {
	t.Parallel()
	for range 2 {
		execute(t, testenv.Database(t), "CREATE TABLE once (n int)")
	}
}

func TestOwnPostgresKeepsACommitThroughACrash(t *testing.T) {
	t.Parallel()
	pg := testenv.Postgres(t)
	execute(t, pg.URL(), "CREATE TABLE kept AS SELECT 'committed' AS word")
	pg.Crash()
	pg.Start()
	execute(t, pg.URL(), "DO $$ BEGIN ASSERT (SELECT word FROM kept) = 'committed'; END $$")
}

func TestNATSKeepsStreamsUntilWiped(t *testing.T) {
	t.Parallel()
	server := testenv.NATS(t)
	if _, err := server.JetStream(t).CreateStream(t.Context(), jetstream.StreamConfig{Name: "S"}); err != nil {
		t.Fatal(err)
	}
	server.Restart()
	if _, err := server.JetStream(t).Stream(t.Context(), "S"); err != nil {
		t.Fatalf("after a restart: %v", err)
	}
	server.Wipe()
	if _, err := server.JetStream(t).Stream(t.Context(), "S"); !errors.Is(err, jetstream.ErrStreamNotFound) {
		t.Fatalf("after a wipe: %v", err)
	}
}

func TestClusterOutlivesANode(t *testing.T) {
	t.Parallel()
	cluster := testenv.Cluster(t)
	js := cluster.JetStream(t)
	ctx, cancel := context.WithTimeout(t.Context(), testenv.Patience)
	defer cancel()
	if _, err := js.CreateStream(ctx, jetstream.StreamConfig{Name: "S", Replicas: 3}); err != nil {
		t.Fatal(err)
	}
	stored := func() bool {
		ctx, cancel := context.WithTimeout(ctx, time.Second)
		defer cancel()
		_, err := js.Publish(ctx, "S", nil)
		return err == nil
	}
	cluster.Stop(0)
	testenv.Eventually(t, "a write without node 0", stored)
	cluster.Start(0)
	cluster.Stop(1)
	testenv.Eventually(t, "a write that needs node 0 again", stored)
}

func TestProcessSeesOnlyItsOwnEnvironment(t *testing.T) {
	t.Setenv("E2B_API_KEY", "a developer's key")
	p := testenv.Start(t, "sh", []string{"GIVEN=yes"}, "-c", `echo "$GIVEN:$E2B_API_KEY"; echo "$HOME" >&2; exit 7`)
	if code := p.Wait(); code != 7 || p.Stdout() != "yes:\n" || strings.TrimSpace(p.Stderr()) == os.Getenv("HOME") {
		t.Fatalf("exit code %d", code)
	}
}

func TestFrozenProcessEndsWithItsTest(t *testing.T) {
	t.Parallel()
	var p *testenv.Process
	t.Run("owner", func(t *testing.T) {
		p = testenv.Start(t, "sleep", nil, "600")
		p.Signal(syscall.SIGSTOP)
	})
	if err := syscall.Kill(p.PID(), 0); !errors.Is(err, syscall.ESRCH) {
		t.Fatalf("the process is still there: %v", err)
	}
}

func TestProgramIsBuiltOnce(t *testing.T) {
	t.Parallel()
	binary := testenv.Build(t, "./testdata/hello")
	if again := testenv.Build(t, "./testdata/hello"); again != binary {
		t.Errorf("built %s and then %s", binary, again)
	}
	if p := testenv.Start(t, binary, nil); p.Wait() != 0 || p.Output() != "hello\n" {
		t.Error("the program did not greet")
	}
}
