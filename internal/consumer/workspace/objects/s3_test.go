//go:build s3

package objects_test

import (
	"bytes"
	"context"
	"fmt"
	"net"
	"net/http"
	"net/http/httptest"
	"net/http/httputil"
	"net/url"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	"github.com/minio/minio-go/v7"
	"github.com/minio/minio-go/v7/pkg/credentials"

	"github.com/sandmeter/sandmeter/internal/consumer/workspace/objects"
	"github.com/sandmeter/sandmeter/internal/events"
	"github.com/sandmeter/sandmeter/internal/test/testenv"
	"github.com/sandmeter/sandmeter/internal/test/testenv/rig"
)

const bucket, accessKey, secretKey = "checkpoints", "sandmeter", "not-a-real-secret"

// seaweed is a SeaweedFS server that checks signatures, behind a proxy that can be made to refuse everything.
type seaweed struct {
	client *minio.Client
	url    string
	away   atomic.Bool
}

func startSeaweed(t *testing.T) *seaweed {
	weed, err := exec.LookPath("weed")
	if err != nil {
		t.Fatalf("run this through .ci/run s3, which installs SeaweedFS: %v", err)
	}
	dir, addr := t.TempDir(), testenv.FreeAddr(t)
	users := filepath.Join(dir, "users.json")
	must(t, os.WriteFile(users, fmt.Appendf(nil,
		`{"identities": [{"name": "test", "actions": ["Admin"], "credentials": [{"accessKey": %q, "secretKey": %q}]}]}`, accessKey, secretKey), 0o600))
	port := func(addr string) string {
		_, port, _ := net.SplitHostPort(addr)
		return port
	}
	args := []string{
		"-logtostderr", "server", "-dir=" + dir, "-ip=127.0.0.1", "-master.peers=none", "-master.telemetry=false", "-master.volumeSizeLimitMB=64", "-volume.max=100",
		"-filer.localSocket=" + dir + "/filer", "-s3", "-s3.config=" + users, "-s3.localSocket=" + dir + "/s3", "-s3.port.iceberg=0", "-s3.port=" + port(addr),
	}
	for _, name := range []string{"master.port", "master.port.grpc", "volume.port", "volume.port.grpc", "filer.port", "filer.port.grpc", "s3.port.grpc"} {
		number := port(testenv.FreeAddr(t))
		args = append(args, "-"+name+"="+number)
		// It also makes a socket for each gRPC port, always in /tmp.
		t.Cleanup(func() {
			_ = os.Remove("/tmp/seaweedfs-" + strings.ReplaceAll(name, ".port.", "-") + "-" + number + ".sock")
		})
	}
	testenv.Start(t, weed, nil, args...)

	s := &seaweed{}
	s.client, err = minio.New(addr, &minio.Options{Creds: credentials.NewStaticV4(accessKey, secretKey, ""), MaxRetries: 1})
	must(t, err)
	testenv.Eventually(t, "the bucket to be made", func() bool { return s.client.MakeBucket(t.Context(), bucket, minio.MakeBucketOptions{}) == nil })
	// A write that comes before the volume server has joined is held for many seconds.
	testenv.Eventually(t, "a first write", func() bool {
		ctx, cancel := context.WithTimeout(t.Context(), time.Second)
		defer cancel()
		_, err := s.client.PutObject(ctx, bucket, "first", bytes.NewReader(make([]byte, 1<<20)), 1<<20, minio.PutObjectOptions{})
		return err == nil
	})
	forward := httputil.NewSingleHostReverseProxy(&url.URL{Scheme: "http", Host: addr})
	proxy := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		if s.away.Load() {
			w.WriteHeader(http.StatusServiceUnavailable)
			return
		}
		forward.ServeHTTP(w, r)
	}))
	t.Cleanup(proxy.Close)
	s.url = proxy.URL
	return s
}

func (s *seaweed) env() []string {
	return []string{"AWS_ENDPOINT_URL_S3=", "AWS_ENDPOINT_URL=" + s.url, "AWS_ACCESS_KEY_ID=" + accessKey, "AWS_SECRET_ACCESS_KEY=" + secretKey, "AWS_SESSION_TOKEN="}
}

func (s *seaweed) open(t *testing.T, location string, env ...string) objects.Store {
	for _, setting := range append(s.env(), env...) {
		name, value, _ := strings.Cut(setting, "=")
		t.Setenv(name, value)
	}
	store, err := objects.NewS3(location)
	must(t, err)
	return store
}

func (s *seaweed) count(t *testing.T, prefix string) (n int) {
	for object := range s.client.ListObjectsIter(t.Context(), bucket, minio.ListObjectsOptions{Prefix: prefix, Recursive: true}) {
		must(t, object.Err)
		n++
	}
	return n
}

func TestS3(t *testing.T) {
	s := startSeaweed(t)
	t.Run("keeps the contract", func(t *testing.T) {
		keepsItsContract(t, s.open(t, "s3://"+bucket+"/a prefix/two deep/"))
		if n := s.count(t, "a prefix/two deep/one/"); n != 1 {
			t.Errorf("%d objects are under the prefix, want 1", n)
		}
	})
	t.Run("says why it refuses", func(t *testing.T) {
		for want, c := range map[string]struct{ bucket, key string }{"signature": {bucket, "hunter2"}, "bucket does not exist": {"misspelt", secretKey}} {
			store := s.open(t, "s3://"+c.bucket, "AWS_SECRET_ACCESS_KEY="+c.key)
			if err := objects.Check(t.Context(), store); err == nil || !strings.Contains(err.Error(), want) || strings.Contains(err.Error(), "hunter2") {
				t.Errorf("got %v, want %q", err, want)
			}
		}
	})
	t.Run("carries files, and stops no command while it is away", s.carriesFiles)
}

func (s *seaweed) carriesFiles(t *testing.T) {
	r := rig.New(t, rig.Options{Env: append(s.env(), "WORKSPACE_STORE=s3://"+bucket+"/files", "CHECKPOINT_INTERVAL=1h", "ACK_WAIT=5s")})
	consumer := r.Consumer()
	session := func(id string) rig.Session { return rig.Session{UserID: "ada", ID: id} }
	checkpoint := func(id string) events.Result { return r.Do(&events.Checkpoint{InSandbox: session(id).Box()}) }
	first := r.OK(session("1").Acquire(events.MIOSA)).Sandbox
	sum := r.OK(session("1").Exec("head -c 20000000 /dev/urandom >large; sha256sum large")).Exec.Stdout
	if result := checkpoint("1"); !result.OK || s.count(t, "files/") != 2 {
		t.Fatalf("the checkpoint gave %v and %d objects, want a pack and a manifest", result.Error, s.count(t, "files/"))
	}
	r.OK(session("1").Release())

	s.away.Store(true)
	if box := r.OK(session("2").Acquire(events.E2B)).Sandbox; box.Restored != nil || box.LeftBehind != first.Identity || box.CheckpointError == "" {
		t.Fatalf("with the store away, the sandbox is %+v", box)
	}
	r.OK(session("2").Exec("echo meanwhile >note"))
	if result := checkpoint("2"); result.OK || !result.Error.Retryable {
		t.Fatalf("with the store away, a checkpoint gave %+v", result)
	}
	if why := r.OK(session("2").Exec("true")).Sandbox.CheckpointError; !strings.Contains(why, "s3://"+bucket) {
		t.Errorf("checkpoint_error is %q", why)
	}
	r.OK(session("2").Release())

	s.away.Store(false)
	if box := r.OK(session("3").Acquire(events.E2B)).Sandbox; box.Restored == nil || box.Restored.From != first.Identity || box.LeftBehind != "" || box.CheckpointError != "" {
		t.Errorf("with the store back, the sandbox is %+v, restored %+v", box, box.Restored)
	}
	if got := r.OK(session("3").Exec("sha256sum large; cat note")).Exec.Stdout; got != sum+"meanwhile\n" {
		t.Errorf("the files give %q", got)
	}

	s.away.Store(true)
	terminate := r.Do(session("3").TerminateAll())
	s.away.Store(false)
	if terminate.Terminated == nil || len(terminate.Terminated.Failed) != 1 {
		t.Errorf("a terminate that could not erase the checkpoints gave %+v", terminate.Terminated)
	}
	testenv.Eventually(t, "the checkpoints to be erased", func() bool { return s.count(t, "files/") == 0 })
	if strings.Contains(consumer.Output(), secretKey) {
		t.Error("the log has the secret key")
	}
}
