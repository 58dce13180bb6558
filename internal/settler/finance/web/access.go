package web

import (
	"context"
	"crypto/sha256"
	"crypto/subtle"
	"fmt"
	"net"
	"net/http"
	"net/netip"
	"net/url"
	"strings"
)

const contentSecurityPolicy = "default-src 'none'; style-src 'self'; img-src 'self'; form-action 'self'; base-uri 'none'; frame-ancestors 'none'"

// Listen binds the page's address. Without a token it must be a loopback one.
func Listen(ctx context.Context, addr, token string) (net.Listener, error) {
	host, _, err := net.SplitHostPort(addr)
	if err != nil {
		return nil, fmt.Errorf("the finance page needs an address such as 127.0.0.1:8090, got %q", addr)
	}
	if token == "" && !isLoopback(host) {
		return nil, fmt.Errorf("%s would show the ledger to other machines; set WEB_TOKEN, or use a loopback address", addr)
	}
	ln, err := new(net.ListenConfig).Listen(ctx, "tcp", addr)
	if err != nil {
		return nil, fmt.Errorf("%w; give the finance page a free address", err)
	}
	return ln, nil
}

func guard(token string, next http.Handler) http.Handler {
	return http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		w.Header().Set("Content-Security-Policy", contentSecurityPolicy)
		w.Header().Set("X-Content-Type-Options", "nosniff")
		w.Header().Set("Referrer-Policy", "no-referrer")
		w.Header().Set("Cache-Control", "no-store")
		switch {
		case token == "" && !isLocal(r):
			http.Error(w, "Without WEB_TOKEN, this page answers only on its own machine, as localhost or 127.0.0.1.", http.StatusForbidden)
		case token != "" && !hasToken(r, token):
			w.Header().Set("WWW-Authenticate", `Basic realm="Sandmeter finance", charset="UTF-8"`)
			http.Error(w, "Sign in with any user name, and WEB_TOKEN as the password.", http.StatusUnauthorized)
		default:
			next.ServeHTTP(w, r)
		}
	})
}

// isLocal checks the name as well as the peer. Any web site can point its own
// name at 127.0.0.1, and its scripts could then read the page through a local browser.
func isLocal(r *http.Request) bool {
	peer, _, _ := net.SplitHostPort(r.RemoteAddr)
	return isLoopback(peer) && isLoopback((&url.URL{Host: r.Host}).Hostname())
}

func isLoopback(host string) bool {
	addr, err := netip.ParseAddr(host)
	return strings.EqualFold(host, "localhost") || err == nil && addr.IsLoopback()
}

// hasToken compares hashes, so that the time taken tells nothing of the token, not even its length.
func hasToken(r *http.Request, token string) bool {
	_, given, ok := r.BasicAuth()
	if !ok {
		given, ok = strings.CutPrefix(r.Header.Get("Authorization"), "Bearer ")
	}
	got, want := sha256.Sum256([]byte(given)), sha256.Sum256([]byte(token))
	return subtle.ConstantTimeCompare(got[:], want[:]) == 1 && ok
}
