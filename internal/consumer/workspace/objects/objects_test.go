package objects_test

import (
	"bytes"
	"crypto/rand"
	"errors"
	"io"
	"slices"
	"strings"
	"testing"
	"testing/iotest"

	"github.com/nats-io/nats-server/v2/server"

	"github.com/sandmeter/sandmeter/internal/consumer/workspace/objects"
	"github.com/sandmeter/sandmeter/internal/test/testenv"
)

func TestMain(m *testing.M) { testenv.Main(m) }

func must(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func random(size int) []byte {
	data := make([]byte, size)
	_, _ = rand.Read(data)
	return data
}

func put(t *testing.T, store objects.Store, name string, content []byte) error {
	// A pack comes from a stream that cannot be read twice.
	return store.Put(t.Context(), name, struct{ io.Reader }{bytes.NewReader(content)}, int64(len(content)))
}

// keepsItsContract is what every store has to pass. It gives the contents of "one/large", which it leaves there.
func keepsItsContract(t *testing.T, store objects.Store) []byte {
	ctx, large := t.Context(), random(9<<20+1)
	if names, err := store.List(ctx, "one"); err != nil || names != nil {
		t.Errorf("an empty store lists %q, %v", names, err)
	}
	must(t, objects.Check(ctx, store))
	must(t, errors.Join(put(t, store, "one/large", large), put(t, store, "one/small", []byte("x")), put(t, store, "one-more/small", []byte("y"))))
	object, err := store.Get(ctx, "one/large")
	must(t, err)
	got, err := io.ReadAll(object)
	if must(t, errors.Join(err, object.Close())); !bytes.Equal(got, large) {
		t.Errorf("got %d bytes back, which are not the %d that were stored", len(got), len(large))
	}

	cut := io.MultiReader(bytes.NewReader(large[:2<<20]), iotest.ErrReader(io.ErrUnexpectedEOF))
	if store.Put(ctx, "one/cut", cut, int64(len(large))) == nil {
		t.Error("an object that was cut short was stored")
	}
	if _, err := store.Get(ctx, "one/cut"); !errors.Is(err, objects.ErrNotFound) {
		t.Errorf("reading it gives %v", err)
	}
	must(t, errors.Join(store.Delete(ctx, "one/cut"), store.Delete(ctx, "one/small"), store.Delete(ctx, "one/never")))
	if names, err := store.List(ctx, "one"); err != nil || !slices.Equal(names, []string{"one/large"}) {
		t.Errorf("the folder has %q, %v", names, err)
	}
	return large
}

func TestNATSKeepsTheContractInTheObjectStoresFormat(t *testing.T) {
	t.Parallel()
	js := testenv.NATS(t).JetStream(t)
	large := keepsItsContract(t, objects.NewNATS(js, 64<<20, 1))
	bucket, err := js.ObjectStore(t.Context(), objects.Bucket)
	must(t, err)
	if got, err := bucket.GetBytes(t.Context(), "one/large"); err != nil || !bytes.Equal(got, large) {
		t.Errorf("NATS's own client read %d bytes, %v", len(got), err)
	}
}

func TestNATSStoreLeavesRoomForCommandsAndForLightUsers(t *testing.T) {
	t.Parallel()
	const serverRoom = 40 << 20
	js := testenv.NATS(t, testenv.Tune(func(o *server.Options) { o.JetStreamMaxStore = serverRoom })).JetStream(t)
	store := objects.NewNATS(js, 4<<30, 1)
	var stored []string
	for _, size := range []int{1 << 20, 50 << 10} {
		for err := error(nil); !errors.Is(err, objects.ErrFull); {
			must(t, err)
			stored = append(stored, "heavy/"+rand.Text())
			err = put(t, store, stored[len(stored)-1], random(size))
		}
	}
	stream, err := js.Stream(t.Context(), objects.Stream)
	must(t, err)
	if info := stream.CachedInfo(); info.Config.MaxBytes > serverRoom/4 || info.State.Bytes < serverRoom/8 {
		t.Errorf("the store has %d bytes of a cap of %d, on a server with room for %d", info.State.Bytes, info.Config.MaxBytes, serverRoom)
	}
	must(t, put(t, store, "light/pack", random(60<<10)))
	must(t, errors.Join(store.Delete(t.Context(), stored[0]), store.Delete(t.Context(), stored[1])))
	must(t, put(t, store, "heavy/again", random(1<<20)))
}

func TestBadS3SettingsAreNamed(t *testing.T) {
	for want, c := range map[string]struct{ location, endpoint string }{
		"needs a bucket":   {"s3://", "http://127.0.0.1:1"},
		"AWS_ENDPOINT_URL": {"s3://bucket", "127.0.0.1:1"},
	} {
		t.Setenv("AWS_ENDPOINT_URL_S3", c.endpoint)
		if _, err := objects.NewS3(c.location); err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("%+v gives %v", c, err)
		}
	}
}
