package stack

import (
	"context"
	"errors"
	"fmt"
	"io"
	"net/http"
	"strings"

	"github.com/sandmeter/sandmeter/internal/stack/standin/loopback"
)

// pluggable is a stand-in that can be given an outage.
type pluggable interface {
	Unplug()
	Plug() error
}

// serveOutages gives the URL at which [Running.SetOutage] reaches the stand-ins. The URL holds a secret.
func (s *Stack) serveOutages(standIns map[string]pluggable) (string, error) {
	server, secret := loopback.New(), loopback.RandomHex(20)
	s.onClose(func() error {
		server.Stop()
		server.Work.Wait()
		return nil
	})
	mux := http.NewServeMux()
	mux.HandleFunc("POST /{secret}/{provider}/{verb}", func(w http.ResponseWriter, r *http.Request) {
		name := r.PathValue("provider")
		switch standIn := standIns[name]; {
		case !loopback.SameSecret(r.PathValue("secret"), secret):
			http.NotFound(w, r)
		case standIn == nil:
			http.Error(w, "it has no stand-in", http.StatusNotFound)
		case r.PathValue("verb") == "break":
			standIn.Unplug()
			s.Log.Info("a stand-in's outage has begun", "provider", name)
		default:
			if err := standIn.Plug(); err != nil {
				http.Error(w, err.Error(), http.StatusInternalServerError)
				return
			}
			s.Log.Info("a stand-in's outage has ended", "provider", name)
		}
	})
	url, err := server.Listen(mux)
	return url + "/" + secret, err
}

// SetOutage starts or ends an outage of one of the stack's stand-ins.
func (r *Running) SetOutage(ctx context.Context, provider string, broken bool) error {
	if r.StandIns == nil {
		return errors.New("this `sandmeter up` is on real providers, and only a stand-in can be broken; use `sandmeter provider drain`")
	}
	if r.StandIns.OutageURL == "" {
		return errors.New("this `sandmeter up` is of an older version; start it again")
	}
	verb := "mend"
	if broken {
		verb = "break"
	}
	req, err := http.NewRequestWithContext(ctx, http.MethodPost, r.StandIns.OutageURL+"/"+provider+"/"+verb, nil)
	if err != nil {
		return err
	}
	// Unlike a client, a transport leaves the URL out of its errors.
	resp, err := (&http.Transport{DisableKeepAlives: true}).RoundTrip(req)
	if err != nil {
		return fmt.Errorf("reach `sandmeter up`: %w", err)
	}
	defer resp.Body.Close()
	if resp.StatusCode != http.StatusOK {
		why, _ := io.ReadAll(resp.Body)
		return fmt.Errorf("cannot %s %s: %s", verb, provider, strings.TrimSpace(string(why)))
	}
	return nil
}
