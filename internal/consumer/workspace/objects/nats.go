package objects

import (
	"bytes"
	"context"
	"crypto/sha256"
	"encoding/base64"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"strings"
	"time"

	"github.com/nats-io/nats.go"
	"github.com/nats-io/nats.go/jetstream"

	"github.com/sandmeter/sandmeter/internal/ops"
	"github.com/sandmeter/sandmeter/internal/streams"
)

const (
	// Bucket is the NATS object store that holds checkpoints, and Stream the stream behind it.
	Bucket = "SANDBOX_WORKSPACES"
	Stream = "OBJ_" + Bucket

	chunkPrefix = "$O." + Bucket + ".C."
	metaPrefix  = "$O." + Bucket + ".M."
	chunkSize   = 512 << 10
	// smallestCap is the least that the bucket is made with.
	smallestCap = 1 << 20
)

// NATS keeps objects in a bucket of NATS's object store, which it makes on first use.
//
// It writes the object store's format itself, so `nats object` can read the
// bucket. The library's client does not suit a shared server: it sends chunks
// without waiting for any, cannot delete from a full bucket, and after a crash
// leaves chunks that no name leads to. Here the chunks' subject is the name.
type NATS struct {
	js       jetstream.JetStream
	stream   *streams.Stream
	maxBytes int64
	replicas int
}

// NewNATS does no I/O. A bucket that exists keeps the cap that its operator gave it.
func NewNATS(js jetstream.JetStream, maxBytes int64, replicas int) *NATS {
	return &NATS{js: js, stream: streams.Open(js, Stream), maxBytes: maxBytes, replicas: max(replicas, 1)}
}

func token(name string) string { return strings.ReplaceAll(name, "/", ".") }

func metaSubject(name string) string {
	return metaPrefix + base64.URLEncoding.EncodeToString([]byte(name))
}

// Put implements [Store].
func (n *NATS) Put(ctx context.Context, name string, content io.Reader, size int64) error {
	if err := n.admit(ctx, name, size); err != nil {
		return err
	}
	info := jetstream.ObjectInfo{
		ObjectMeta: jetstream.ObjectMeta{Name: name, Opts: &jetstream.ObjectMetaOptions{ChunkSize: chunkSize}},
		Bucket:     Bucket, NUID: token(name), Size: uint64(size),
	}
	digest, buffer := sha256.New(), make([]byte, min(size, chunkSize))
	for left := size; left > 0; info.Chunks++ {
		chunk := buffer[:min(left, chunkSize)]
		if _, err := io.ReadFull(content, chunk); err != nil {
			return err
		}
		digest.Write(chunk)
		if err := n.publish(ctx, chunkPrefix+info.NUID, chunk); err != nil {
			return err
		}
		left -= int64(len(chunk))
	}
	info.Digest = jetstream.GetObjectDigestValue(digest)
	meta, err := json.Marshal(info)
	if err != nil {
		return err
	}
	return n.publish(ctx, metaSubject(name), meta)
}

func (n *NATS) publish(ctx context.Context, subject string, data []byte) error {
	const storeFailed jetstream.ErrorCode = 10077 // as when a limit is reached
	_, err := n.stream.Publish(ctx, &nats.Msg{Subject: subject, Data: data})
	if refusal, ok := errors.AsType[*jetstream.APIError](err); ok && refusal.ErrorCode == storeFailed || errors.Is(err, streams.ErrFull) {
		return fmt.Errorf("%w: %w", ErrFull, err)
	}
	return err
}

// admit keeps the last tenth of the bucket for workspaces that hold under a hundredth of it.
// Half of that tenth also takes anybody's small objects, since it takes a new manifest to free room.
func (n *NATS) admit(ctx context.Context, name string, size int64) error {
	folder, _, _ := strings.Cut(name, "/")
	info, err := n.info(ctx, folder)
	if errors.Is(err, jetstream.ErrStreamNotFound) {
		if err = n.create(ctx); err == nil {
			info, err = n.info(ctx, folder)
		}
	}
	if err != nil {
		return err
	}
	held := size
	for _, chunks := range info.State.Subjects {
		held += int64(chunks-1) * chunkSize
	}
	limit, after := info.Config.MaxBytes, int64(info.State.Bytes)+size
	little := limit / 100
	fits := after <= limit/10*9 || (size <= little && after <= limit/20*19) || (held <= little && after <= limit)
	if limit > 0 && !fits {
		return fmt.Errorf("%w: %s holds %s of %s, and this needs %s more", ErrFull, Stream, ops.Size(after-size).About(), ops.Size(limit).About(), ops.Size(size).About())
	}
	return nil
}

// info describes the bucket, with the number of chunks of each object in a folder.
func (n *NATS) info(ctx context.Context, folder string) (*jetstream.StreamInfo, error) {
	ctx, cancel := context.WithTimeout(ctx, streams.CallTimeout)
	defer cancel()
	stream, err := n.js.Stream(ctx, Stream)
	if err != nil {
		return nil, fmt.Errorf("open %s: %w", Stream, err)
	}
	return stream.Info(ctx, jetstream.WithSubjectFilter(chunkPrefix+folder+".*"))
}

// create makes the bucket. NATS reserves a cap in full, so a bucket that took all the room that is left would
// starve commands and usage, whose streams have no cap. It is made only where there is room for four.
func (n *NATS) create(ctx context.Context) error {
	const noRoomOnServer, noRoomInCluster jetstream.ErrorCode = 10047, 10005
	const share = 4
	ctx, cancel := context.WithTimeout(ctx, 2*streams.CallTimeout)
	defer cancel()
	cfg := jetstream.StreamConfig{
		Name: Stream, Subjects: []string{chunkPrefix + ">", metaPrefix + ">"}, MaxBytes: share * n.maxBytes, Replicas: n.replicas,
		Discard: jetstream.DiscardNew, AllowRollup: true, AllowDirect: n.replicas == 1, Metadata: map[string]string{"sandmeter.format": "1"},
	}
	for {
		_, err := n.js.CreateStream(ctx, cfg)
		refusal, refused := errors.AsType[*jetstream.APIError](err)
		switch {
		case errors.Is(err, jetstream.ErrStreamNameAlreadyInUse):
			return nil
		case refused && (refusal.ErrorCode == noRoomOnServer || refusal.ErrorCode == noRoomInCluster) && cfg.MaxBytes/2 >= share*smallestCap:
			cfg.MaxBytes /= 2
			continue
		case err == nil:
			cfg.MaxBytes /= share
			_, err = n.js.UpdateStream(ctx, cfg)
		}
		if err != nil {
			return fmt.Errorf("make %s: %w", Stream, err)
		}
		return nil
	}
}

// Get implements [Store].
func (n *NATS) Get(ctx context.Context, name string) (io.ReadCloser, error) {
	meta, err := n.stream.Last(ctx, metaSubject(name))
	if (err == nil && meta == nil) || errors.Is(err, jetstream.ErrStreamNotFound) {
		return nil, fmt.Errorf("%w: %s", ErrNotFound, name)
	}
	if err != nil {
		return nil, err
	}
	var info jetstream.ObjectInfo
	if err := json.Unmarshal(meta.Data, &info); err != nil {
		return nil, fmt.Errorf("read the description of %s: %w", name, err)
	}
	var after uint64
	return &chunkReader{left: info.Chunks, next: func() ([]byte, error) {
		chunk, err := n.stream.Next(ctx, chunkPrefix+info.NUID, after)
		if err != nil {
			return nil, err
		}
		if chunk == nil {
			return nil, fmt.Errorf("%w: %s was deleted while it was read", ErrNotFound, name)
		}
		after = chunk.Sequence
		return chunk.Data, nil
	}}, nil
}

type chunkReader struct {
	left    uint32
	next    func() ([]byte, error)
	current bytes.Reader
}

func (r *chunkReader) Read(p []byte) (int, error) {
	if r.current.Len() == 0 && r.left > 0 {
		chunk, err := r.next()
		if err != nil {
			return 0, err
		}
		r.left--
		r.current.Reset(chunk)
	}
	return r.current.Read(p)
}

func (r *chunkReader) Close() error { return nil }

// Delete implements [Store]. The chunks go last, because they are what List finds.
func (n *NATS) Delete(ctx context.Context, name string) error {
	ctx, cancel := context.WithTimeout(ctx, 30*time.Second)
	defer cancel()
	stream, err := n.js.Stream(ctx, Stream)
	for _, subject := range []string{metaSubject(name), chunkPrefix + token(name)} {
		if err == nil {
			err = stream.Purge(ctx, jetstream.WithPurgeSubject(subject))
		}
	}
	if err != nil && !errors.Is(err, jetstream.ErrStreamNotFound) {
		return fmt.Errorf("delete %s from %s: %w", name, Stream, err)
	}
	return nil
}

// List implements [Store].
func (n *NATS) List(ctx context.Context, folder string) (names []string, err error) {
	info, err := n.info(ctx, folder)
	if errors.Is(err, jetstream.ErrStreamNotFound) {
		return nil, nil
	}
	if err != nil {
		return nil, err
	}
	for subject := range info.State.Subjects {
		names = append(names, strings.ReplaceAll(strings.TrimPrefix(subject, chunkPrefix), ".", "/"))
	}
	return names, nil
}

// String implements [Store].
func (n *NATS) String() string { return "the NATS object store " + Bucket }
