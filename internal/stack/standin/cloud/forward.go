package cloud

import (
	"io"
	"log"
	"net/http"
	"net/http/httputil"
	"net/url"
)

// Forward passes a visit on to a port of the sandbox, without the headers that were meant for
// the provider. It reports false, having written nothing, if no process of that sandbox answers there.
func Forward(x *Exchange, sb *Record, port uint16, drop ...string) (answered bool) {
	addr, answered := sb.Machine.Listening(port)
	if !answered {
		return false
	}
	proxy := httputil.ReverseProxy{
		Rewrite: func(r *httputil.ProxyRequest) {
			r.SetURL(&url.URL{Scheme: "http", Host: addr.String()})
			for _, name := range drop {
				r.Out.Header.Del(name)
			}
		},
		// A kept connection would outlive the check of who listens.
		Transport:     &http.Transport{DisableKeepAlives: true, DisableCompression: true},
		FlushInterval: -1,
		ErrorLog:      log.New(io.Discard, "", 0),
		ErrorHandler:  func(http.ResponseWriter, *http.Request, error) { answered = false },
	}
	proxy.ServeHTTP(x.W, x.R)
	return answered
}
