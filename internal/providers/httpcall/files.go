package httpcall

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"io"
	"mime/multipart"
	"net/http"
	"sync"
)

// File is the one file of a form.
type File struct {
	// Fields come before the file.
	Fields  map[string]string
	Content io.Reader
	Size    int64
}

// SendFile posts a form as it reads the file. If that reading fails, its error is returned.
func (c *Caller) SendFile(ctx context.Context, r Request, file File) error {
	// A buffer takes every write, so the form's own errors need no check.
	var text bytes.Buffer
	form := multipart.NewWriter(&text)
	for name, value := range file.Fields {
		_ = form.WriteField(name, value)
	}
	_, _ = form.CreateFormFile("file", "file")
	headSize := text.Len()
	_ = form.Close()
	head, tail := text.Bytes()[:headSize], text.Bytes()[headSize:]

	content := &lentReader{source: file.Content, left: file.Size}
	req, err := http.NewRequestWithContext(ctx, http.MethodPost, r.URL, io.MultiReader(bytes.NewReader(head), content, bytes.NewReader(tail)))
	if err != nil {
		return c.unencodable(r.Call)
	}
	req.Header, req.ContentLength = r.Header, int64(text.Len())+file.Size
	req.Header.Set("Content-Type", form.FormDataContentType())
	resp, err := c.Do(r.Call, req)
	if err == nil {
		_, _ = io.Copy(io.Discard, io.LimitReader(resp.Body, maxRefusal)) // so that the connection is kept
		_ = resp.Body.Close()
	}
	if readErr := content.takeBack(); readErr != nil {
		return fmt.Errorf("read the file to send: %w", readErr)
	}
	return err
}

// lentReader gives net/http an exact number of bytes of a caller's reader. After
// an early refusal net/http goes on reading, when the caller may be using it again.
type lentReader struct {
	mu     sync.Mutex
	source io.Reader
	left   int64
	err    error
}

func (l *lentReader) Read(p []byte) (int, error) {
	l.mu.Lock()
	defer l.mu.Unlock()
	if l.source == nil {
		return 0, io.ErrClosedPipe
	}
	if l.left <= 0 {
		return 0, io.EOF
	}
	n, err := l.source.Read(p[:min(int64(len(p)), l.left)])
	l.left -= int64(n)
	if l.left == 0 {
		return n, nil
	}
	if errors.Is(err, io.EOF) {
		err = io.ErrUnexpectedEOF
	}
	l.err = err
	return n, err
}

// takeBack ends the loan, and gives the source's error if it had one.
func (l *lentReader) takeBack() error {
	l.mu.Lock()
	defer l.mu.Unlock()
	l.source = nil
	return l.err
}

// OpenFile makes a call whose reply is a file. Reading it fails as the call would.
func (c *Caller) OpenFile(ctx context.Context, r Request) (io.ReadCloser, error) {
	r.Header.Set("Accept", "*/*")
	r.Header.Set("Accept-Encoding", "identity") // what we move in bulk is compressed already
	resp, err := c.Open(ctx, r)                 //nolint:bodyclose // the caller closes it
	if err != nil {
		return nil, err
	}
	return &fileBody{ReadCloser: resp.Body, describe: func(err error) error { return c.BrokeOff(ctx, r.Call, err) }}, nil
}

type fileBody struct {
	io.ReadCloser
	describe func(error) error
}

func (b *fileBody) Read(p []byte) (int, error) {
	n, err := b.ReadCloser.Read(p)
	if err != nil && !errors.Is(err, io.EOF) {
		err = b.describe(err)
	}
	return n, err
}
