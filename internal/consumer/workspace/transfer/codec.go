package transfer

import (
	"fmt"
	"io"

	"github.com/klauspost/compress/gzip"
	"github.com/klauspost/compress/zstd"
)

// A sandbox compresses with zstd if it has that, and otherwise with gzip. In both, streams can be joined end to end.
const (
	codecZstd = "zstd"
	codecGzip = "gzip"
)

func decompress(codec string, r io.Reader) (io.ReadCloser, error) {
	switch codec {
	case codecGzip:
		return gzip.NewReader(r)
	case codecZstd:
		// A stream says itself how much memory it takes to read. Ours, and those of zstd -1, have a window of 512 KiB.
		d, err := zstd.NewReader(r, zstd.WithDecoderConcurrency(1), zstd.WithDecoderMaxWindow(1<<20), zstd.WithDecoderLowmem(false))
		if err != nil {
			return nil, err
		}
		return d.IOReadCloser(), nil
	}
	return nil, fmt.Errorf("unknown compression %q", printable(codec))
}

// compressed runs write on a stream that is compressed into w.
func compressed(codec string, w io.Writer, write func(io.Writer) error) (err error) {
	var stream io.WriteCloser
	if codec == codecGzip {
		stream, err = gzip.NewWriterLevel(w, gzip.BestSpeed)
	} else {
		stream, err = zstd.NewWriter(w, zstd.WithEncoderLevel(zstd.SpeedFastest), zstd.WithEncoderConcurrency(1), zstd.WithWindowSize(1<<19), zstd.WithZeroFrames(true))
	}
	if err == nil {
		err = write(stream)
	}
	if err != nil {
		return err
	}
	return stream.Close()
}
