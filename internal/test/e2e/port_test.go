package e2e

import (
	"fmt"
	"io"
	"maps"
	"net"
	"net/http"
	"net/http/httptest"
	"strings"
	"testing"
	"time"

	"github.com/sandmeter/sandmeter/internal/events"
	"github.com/sandmeter/sandmeter/internal/test/testenv"
	"github.com/sandmeter/sandmeter/internal/test/testenv/rig"
)

// serve starts a web server in a session's sandbox, and gives its port once a visit is answered.
func (w *world) serve(s rig.Session) (int, *events.PortResult) {
	line, port := testenv.WebServer(w.t)
	server := s.Exec(line)
	server.Background = true
	w.OK(server)
	opened := w.openPort(s, port)
	testenv.Eventually(w.t, "the page", func() bool { return w.visit(opened.URL+"/a?b=c", opened.Headers) == "200 served /a?b=c" })
	return port, opened
}

func (w *world) openPort(s rig.Session, port int) *events.PortResult {
	w.t.Helper()
	return w.OK(&events.Port{InSandbox: s.Box(), Port: port}).Port
}

// visit gives the status, and the page if there is one.
func (w *world) visit(url string, headers map[string]string) string {
	req, err := http.NewRequest(http.MethodGet, url, nil)
	w.must(err)
	for name, value := range headers {
		req.Header.Set(name, value)
	}
	resp, err := (&http.Client{Timeout: testenv.Patience, Transport: &http.Transport{DisableKeepAlives: true}}).Do(req)
	w.must(err)
	defer resp.Body.Close()
	if resp.StatusCode != http.StatusOK {
		return fmt.Sprint(resp.StatusCode)
	}
	page, _ := io.ReadAll(resp.Body)
	return "200 " + string(page)
}

func TestPortIsPrivateAndReachesOnlyItsOwnSandbox(t *testing.T) {
	onBoth(t, func(t *testing.T, name string) {
		w := setup(t)
		box := w.OK(s1.Acquire(name)).Sandbox
		w.OK(other.Acquire(name))
		port, opened := w.serve(s1)
		equal(t, "public", opened.Public, false)
		equal(t, "it expires", opened.ExpiresAt.After(time.Now()), name == events.MIOSA)
		equal(t, "the URL when asked again", w.openPort(s1, port).URL, opened.URL)
		for _, key := range []string{w.MIOSA.Key(), w.E2B.Key(), w.E2B.AccessToken(box.ID)} {
			equal(t, "a key is given away", strings.Contains(fmt.Sprint(opened), key), false)
		}

		theirs := w.openPort(other, port)
		equal(t, "the same port of another's sandbox", w.visit(theirs.URL, theirs.Headers), "502")
		refused := map[string]string{events.MIOSA: "401", events.E2B: "403"}[name]
		for header := range opened.Headers {
			if strings.HasSuffix(header, "token") {
				headers := maps.Clone(opened.Headers)
				headers[header] = theirs.Headers[header]
				equal(t, "a visit with another's token", w.visit(opened.URL, headers), refused)
				delete(headers, header)
				equal(t, "a visit with none", w.visit(opened.URL, headers), refused)
			}
		}

		outside := httptest.NewServer(http.HandlerFunc(func(http.ResponseWriter, *http.Request) { t.Error("a server outside the sandbox was reached") }))
		defer outside.Close()
		stray := w.openPort(s1, outside.Listener.Addr().(*net.TCPAddr).Port)
		equal(t, "a port of the host", w.visit(stray.URL, stray.Headers), "502")

		w.must(w.provider(name).Pause(box.ID))
		opened = w.openPort(s1, port)
		equal(t, "the page after a pause", w.visit(opened.URL+"/", opened.Headers), "200 served /")
	})
}

func TestE2BPortsArePublicOnlyByChoiceAndNeverEnvds(t *testing.T) {
	w := setup(t, "E2B_PUBLIC_PORTS=true")
	w.OK(s1.Acquire(events.E2B))
	_, opened := w.serve(s1)
	equal(t, "public", opened.Public, true)
	equal(t, "the token", opened.Headers["e2b-traffic-access-token"], "")
	w.refused(w.Do(&events.Port{InSandbox: s1.Box(), Port: 49983}), events.CodeInvalidCommand)
}
