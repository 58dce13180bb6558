package cloud

import (
	"bufio"
	"net"
	"net/http"
	"time"
)

// skewedWriter dates a reply by a wrong clock at the moment when it begins, as net/http does by the right one.
type skewedWriter struct {
	http.ResponseWriter
	skew  time.Duration
	begun bool
}

func (w *skewedWriter) WriteHeader(status int) {
	w.begun = true
	w.Header().Set("Date", time.Now().Add(w.skew).UTC().Format(http.TimeFormat))
	w.ResponseWriter.WriteHeader(status)
}

func (w *skewedWriter) Write(data []byte) (int, error) {
	if !w.begun {
		w.WriteHeader(http.StatusOK)
	}
	return w.ResponseWriter.Write(data)
}

func (w *skewedWriter) Unwrap() http.ResponseWriter { return w.ResponseWriter }

// Hijack is here because the WebSocket library does not look through Unwrap.
func (w *skewedWriter) Hijack() (net.Conn, *bufio.ReadWriter, error) {
	return http.NewResponseController(w.ResponseWriter).Hijack()
}
