package testenv

import (
	"bufio"
	"bytes"
	"context"
	"io"
	"net"
	"regexp"
	"strconv"
	"strings"
	"sync"
	"testing"
	"time"
)

// Skewed gives a URL through which the server's clock seems to be ahead by skew, in whole seconds.
// It leads to a proxy that moves the times in JetStream's replies, headers and acknowledgement subjects.
func (s *NATSServer) Skewed(t testing.TB, skew time.Duration) string {
	t.Helper()
	return s.proxied(t, func(to io.Writer, from *bufio.Reader) { copySkewed(to, from, skew) })
}

var serverVersion = regexp.MustCompile(`"version":"[^"]*"`)

// AsVersion gives a URL through which the server says that it is another version.
func (s *NATSServer) AsVersion(t testing.TB, version string) string {
	t.Helper()
	return s.proxied(t, func(to io.Writer, from *bufio.Reader) {
		for line, err := from.ReadString('\n'); err == nil; line, err = from.ReadString('\n') {
			if strings.HasPrefix(line, "INFO ") {
				line = serverVersion.ReplaceAllString(line, `"version":"`+version+`"`)
			}
			_, _ = io.WriteString(to, line) // a client that hangs up ends the read too
		}
	})
}

// proxied gives the URL of a proxy in which rewrite copies the server's side of each connection.
func (s *NATSServer) proxied(t testing.TB, rewrite func(to io.Writer, from *bufio.Reader)) string {
	t.Helper()
	listener, err := new(net.ListenConfig).Listen(t.Context(), "tcp", "127.0.0.1:0")
	if err != nil {
		t.Fatal(err)
	}
	var wg sync.WaitGroup
	t.Cleanup(wg.Wait)
	closeAtEnd(t, listener)
	wg.Go(func() {
		for {
			client, err := listener.Accept()
			if err != nil {
				return
			}
			server, err := new(net.Dialer).DialContext(t.Context(), "tcp", strings.TrimPrefix(s.URL(), "nats://"))
			if err != nil {
				_ = client.Close()
				continue
			}
			closeAtEnd(t, client)
			wg.Go(func() {
				defer func() { _ = server.Close() }()
				_, _ = io.Copy(server, client) // until either hangs up
			})
			wg.Go(func() {
				defer func() { _ = client.Close() }()
				rewrite(client, bufio.NewReader(server))
			})
		}
	})
	return "nats://" + listener.Addr().String()
}

func closeAtEnd(t testing.TB, c io.Closer) {
	context.AfterFunc(t.Context(), func() { _ = c.Close() })
}

var (
	ackTime    = regexp.MustCompile(`(\$JS\.ACK\.\S*\.)(\d{19})\b`)
	apiTime    = regexp.MustCompile(`("(?:ts|time)":")([\d-]{10}T[\d:]{8})`)
	headerTime = regexp.MustCompile(`(Nats-Time-Stamp: )([\d-]{10}T[\d:]{8})`)
)

// copySkewed copies the server's side of the protocol until either end fails. No time changes its length, so the sizes in it stay true.
func copySkewed(to io.Writer, from *bufio.Reader, skew time.Duration) {
	nanoseconds := func(text string) string {
		n, _ := strconv.ParseInt(text, 10, 64)
		return strconv.FormatInt(n+int64(skew), 10)
	}
	date := func(text string) string {
		const layout = "2006-01-02T15:04:05"
		at, _ := time.Parse(layout, text)
		return at.Add(skew).Format(layout)
	}
	for {
		line, err := from.ReadBytes('\n')
		if err != nil {
			return
		}
		var body []byte
		if words := strings.Fields(string(line)); words[0] == "MSG" || words[0] == "HMSG" {
			size, _ := strconv.Atoi(words[len(words)-1])
			body = make([]byte, size+len("\r\n"))
			if _, err := io.ReadFull(from, body); err != nil {
				return
			}
		}
		moveTimes(line, ackTime, nanoseconds)
		moveTimes(body, headerTime, date)
		if bytes.HasPrefix(body, []byte(`{"type":"io.nats.jetstream.api`)) {
			moveTimes(body, apiTime, date)
		}
		if _, err := to.Write(append(line, body...)); err != nil {
			return
		}
	}
}

// moveTimes rewrites, in place, the second group of each match.
func moveTimes(text []byte, pattern *regexp.Regexp, move func(string) string) {
	for _, match := range pattern.FindAllSubmatchIndex(text, -1) {
		found := text[match[4]:match[5]]
		copy(found, move(string(found)))
	}
}
