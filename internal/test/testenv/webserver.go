package testenv

import (
	"fmt"
	"net"
	"net/http"
	"net/netip"
	"os"
	"testing"
)

const serveVariable = "TESTENV_SERVE_AT"

// WebServer gives a shell line that serves HTTP on a free loopback port. The server is the test's own
// binary, so that no other is needed. It prints "listening", logs each request on standard error,
// and answers with "served", the URL and any provider's token that reached it.
func WebServer(t testing.TB) (line string, port int) {
	t.Helper()
	requireMain(t)
	addr := FreeAddr(t)
	self, err := os.Executable()
	must(t, err)
	return fmt.Sprintf("%s=%s exec '%s'", serveVariable, addr, self), int(netip.MustParseAddrPort(addr).Port())
}

// serveIfAsked never returns in a process that a line of [WebServer] started.
func serveIfAsked() {
	addr := os.Getenv(serveVariable)
	if addr == "" {
		return
	}
	listener, err := net.Listen("tcp", addr)
	if err != nil {
		panic(err)
	}
	fmt.Println("listening")
	panic(http.Serve(listener, http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		fmt.Fprintln(os.Stderr, r.Method, r.URL)
		fmt.Fprint(w, "served ", r.URL, r.Header.Get("X-Miosa-Preview-Token"), r.Header.Get("E2b-Traffic-Access-Token"))
	})))
}
