package settle

import (
	"bytes"
	"encoding/gob"
	"fmt"
	"os"

	"github.com/klauspost/compress/zstd"
)

// scratch holds compressed chunks for the length of one import. They go to a temporary
// file, and stay in memory where there can be none or it is full, as in a read-only container.
type scratch struct {
	// file is nil if none could be made.
	file    *os.File
	size    int64
	encoder *zstd.Encoder
	decoder *zstd.Decoder
}

// chunk is in the scratch file, unless held is set.
type chunk struct {
	offset int64
	length int
	held   []byte
}

func newScratch() *scratch {
	s := &scratch{}
	// These options are valid.
	s.encoder, _ = zstd.NewWriter(nil, zstd.WithEncoderLevel(zstd.SpeedFastest), zstd.WithEncoderConcurrency(1))
	s.decoder, _ = zstd.NewReader(nil, zstd.WithDecoderConcurrency(1))
	if file, err := os.CreateTemp("", "sandmeter-import-"); err == nil {
		s.file = file
		_ = os.Remove(file.Name()) // where an open file cannot be removed, it stays in the temporary folder
	}
	return s
}

func (s *scratch) close() {
	s.decoder.Close()
	if s.file != nil {
		_ = s.file.Close() // nothing in it is wanted
	}
}

func (s *scratch) put(data []byte) chunk {
	packed := s.encoder.EncodeAll(data, nil)
	if s.file != nil {
		if _, err := s.file.WriteAt(packed, s.size); err == nil {
			c := chunk{offset: s.size, length: len(packed)}
			s.size += int64(len(packed))
			return c
		}
	}
	return chunk{held: bytes.Clone(packed)}
}

func (s *scratch) get(c chunk) ([]byte, error) {
	if c.held == nil {
		c.held = make([]byte, c.length)
		if _, err := s.file.ReadAt(c.held, c.offset); err != nil {
			return nil, err
		}
	}
	return s.decoder.DecodeAll(c.held, nil)
}

// spill is a list that keeps only its end in memory. T must suit encoding/gob.
type spill[T any] struct {
	scratch *scratch
	// limit is how many bytes of items may wait in tail.
	limit, waiting int
	tail           []T
	chunks         []chunk
}

// add appends an item of about the given size.
func (s *spill[T]) add(item T, size int) error {
	s.tail, s.waiting = append(s.tail, item), s.waiting+size
	if s.waiting < s.limit {
		return nil
	}
	var encoded bytes.Buffer
	if err := gob.NewEncoder(&encoded).Encode(s.tail); err != nil {
		return fmt.Errorf("set events aside: %w", err)
	}
	clear(s.tail)
	s.chunks, s.tail, s.waiting = append(s.chunks, s.scratch.put(encoded.Bytes())), s.tail[:0], 0
	return nil
}

// each passes fn all the items in order, some at a time.
func (s *spill[T]) each(fn func([]T) error) error {
	for _, c := range s.chunks {
		var items []T
		encoded, err := s.scratch.get(c)
		if err == nil {
			err = gob.NewDecoder(bytes.NewReader(encoded)).Decode(&items)
		}
		if err != nil {
			return fmt.Errorf("read the import's temporary file: %w", err)
		}
		if err := fn(items); err != nil {
			return err
		}
	}
	return fn(s.tail)
}
