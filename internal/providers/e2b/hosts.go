package e2b

import (
	"cmp"
	"errors"
	"fmt"
	"regexp"
	"strings"

	"github.com/sandmeter/sandmeter/internal/providers/httpcall"
)

const defaultDomain = "e2b.app"

var domainShape = regexp.MustCompile(`^[a-z0-9-]+(\.[a-z0-9-]+)+$`)

// hosts is where E2B is.
type hosts struct {
	api string
	// configured is E2B_DOMAIN.
	configured string
	// proxy is the address that all sandboxes share.
	proxy string
	// domain is what follows "https://sandbox." in proxy, if it has that form. Each port
	// of each sandbox then has a host of its own under it too.
	domain string
	// pinned means that a sandbox is reached by proxy, whatever domain E2B gives for it:
	// either the operator named the proxy, or the API is not on TLS and so is believed less.
	pinned bool
}

func newHosts(cfg Config) (hosts, error) {
	var domainErr, proxyErr error
	domain := strings.ToLower(strings.TrimSpace(cfg.Domain))
	if domain != "" && !domainShape.MatchString(domain) {
		domainErr = fmt.Errorf("E2B_DOMAIN must be a domain name such as %s, got %q", defaultDomain, cfg.Domain)
	}
	api, apiErr := httpcall.BaseURL("E2B_API_URL", cmp.Or(cfg.APIURL, "https://api."+cmp.Or(domain, defaultDomain)))
	h := hosts{api: api, configured: domain, proxy: strings.Replace(api, "://api.", "://sandbox.", 1), pinned: !strings.HasPrefix(api, "https://")}
	switch {
	case cfg.SandboxURL != "":
		h.proxy, proxyErr = httpcall.BaseURL("E2B_SANDBOX_URL", cfg.SandboxURL)
		h.pinned = true
	case domain != "" && !h.pinned:
		h.proxy = "https://sandbox." + domain
	}
	if rest, ok := strings.CutPrefix(h.proxy, "https://sandbox."); ok && domainShape.MatchString(rest) {
		h.domain = rest
	}
	return h, errors.Join(domainErr, apiErr, proxyErr)
}

// elsewhere reports whether we go by the domain that E2B gave for a sandbox, as it does for one in another cluster.
func (h hosts) elsewhere(given string) bool {
	return !h.pinned && given != h.domain && domainShape.MatchString(given)
}

// envd prefers the shared address, whose connections serve every sandbox.
func (h hosts) envd(id, given string) string {
	if h.elsewhere(given) {
		return ownHost(id, envdPort, given)
	}
	return h.proxy
}

// port prefers the port's own host, which needs no headers to be routed.
func (h hosts) port(id string, port int, given string) (url string, shared bool) {
	switch {
	case h.elsewhere(given):
		return ownHost(id, port, given), false
	case h.domain != "":
		return ownHost(id, port, h.domain), false
	}
	return h.proxy, true
}

func ownHost(id string, port int, domain string) string {
	return fmt.Sprintf("https://%d-%s.%s", port, id, domain)
}
