package e2b_test

import (
	"fmt"
	"net/http"
	"net/url"
	"strings"
	"testing"

	"github.com/sandmeter/sandmeter/internal/providers"
	"github.com/sandmeter/sandmeter/internal/providers/e2b"
	"github.com/sandmeter/sandmeter/internal/providers/httpcall/scripted"
)

// diversion sends every request to one loopback server, and notes where it was meant to go.
type diversion struct {
	to    *scripted.Server
	meant []string
}

func (d *diversion) RoundTrip(req *http.Request) (*http.Response, error) {
	d.meant = append(d.meant, req.URL.Scheme+"://"+req.URL.Host)
	req = req.Clone(req.Context())
	req.URL = &url.URL{Scheme: "http", Host: d.to.Listener.Addr().String(), Path: req.URL.Path}
	return d.to.Client().Transport.RoundTrip(req)
}

func TestWhereASandboxIsReached(t *testing.T) {
	t.Parallel()
	for name, c := range map[string]struct {
		cfg                    e2b.Config
		given, api, envd, port string
		doubt                  string
	}{
		"domain":           {e2b.Config{Domain: "eu.test"}, "", "https://api.eu.test", "https://sandbox.eu.test", "https://80-ia.eu.test", ""},
		"API URL":          {e2b.Config{APIURL: "https://api.eu.test"}, "eu.test", "https://api.eu.test", "https://sandbox.eu.test", "https://80-ia.eu.test", ""},
		"another cluster":  {e2b.Config{Domain: "eu.test"}, "own.test", "https://api.eu.test", "https://49983-ia.own.test", "https://80-ia.own.test", ""},
		"not a domain":     {e2b.Config{Domain: "eu.test"}, "own.test/x?", "https://api.eu.test", "https://sandbox.eu.test", "https://80-ia.eu.test", ""},
		"proxy named":      {e2b.Config{Domain: "eu.test", SandboxURL: "https://p.test"}, "own.test", "https://api.eu.test", "https://p.test", "https://p.test", "under own.test"},
		"API without TLS":  {e2b.Config{APIURL: "http://127.0.0.1:1"}, "own.test", "http://127.0.0.1:1", "http://127.0.0.1:1", "http://127.0.0.1:1", "under own.test"},
		"two that dispute": {e2b.Config{Domain: "eu.test", APIURL: "https://api.us.test"}, "", "https://api.us.test", "https://sandbox.eu.test", "https://80-ia.eu.test", "E2B_DOMAIN is eu.test"},
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			record := reply{Body: fmt.Sprintf(`{"sandboxID":"ia","state":"running","envdAccessToken":"token","domain":%q}`, c.given)}
			d := &diversion{to: scripted.Serve(t, record, success, record, record, record)}
			c.cfg.APIKey = key
			client := newClient(t, c.cfg, &http.Client{Transport: d})
			_, err := client.Exec(t.Context(), "ia", providers.Command{})
			must(t, err)
			opened, err := client.OpenPort(t.Context(), "ia", 80)
			must(t, err)
			if d.meant[0] != c.api || d.meant[1] != c.envd || opened.URL != c.port {
				t.Errorf("called %v, and gave the port as %s", d.meant, opened.URL)
			}
			// With no traffic token it is public, as the sandboxes of earlier versions are.
			if routed := opened.Headers["E2b-Sandbox-Port"] == "80"; !opened.Public || routed == strings.Contains(c.port, "80-ia") {
				t.Errorf("gave %+v", opened)
			}
			if doubts := strings.Join(client.Review(t.Context(), "ia"), ";"); !strings.Contains(doubts, c.doubt) || (doubts == "") != (c.doubt == "") {
				t.Errorf("the review gives %q, want %q", doubts, c.doubt)
			}
		})
	}
}

func TestAskingForAPortWakesNothing(t *testing.T) {
	t.Parallel()
	client, _ := setup(t, reply{To: "GET /sandboxes/ia", Body: `{"sandboxID":"ia","state":"paused"}`})
	_, err := client.OpenPort(t.Context(), "ia", 80)
	scripted.Check(t, err, refusal(providers.ErrNotRunning))
}
