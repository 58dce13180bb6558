// Package streams connects to NATS and sets up Sandmeter's streams and buckets.
package streams

import (
	"errors"
	"fmt"
	"log/slog"
	"net/url"
	"strings"
	"time"

	"github.com/nats-io/nats.go"
)

// Config is how to reach NATS.
type Config struct {
	URL      string `name:"nats-url" env:"NATS_URL" default:"nats://127.0.0.1:4222" help:"NATS servers, comma-separated. May hold a token, or a user and password."`
	Creds    string `name:"nats-creds" env:"NATS_CREDS" placeholder:"FILE" help:"NATS credentials file."`
	TLSCA    string `name:"nats-tls-ca" env:"NATS_TLS_CA" placeholder:"FILE" help:"Certificate authority that signed the NATS server's certificate."`
	TLSCert  string `name:"nats-tls-cert" env:"NATS_TLS_CERT" placeholder:"FILE" help:"Client certificate for NATS."`
	TLSKey   string `name:"nats-tls-key" env:"NATS_TLS_KEY" placeholder:"FILE" help:"Key of the client certificate."`
	Replicas int    `name:"nats-replicas" env:"NATS_REPLICAS" default:"1" help:"Replicas of each stream that has to be created."`
}

// Role is who connects. It names the connection, and its reply subjects are
// _INBOX_<role>.>, so that permissions can keep one role from reading another's replies.
type Role string

// The roles of our own programs. Agent services keep the default _INBOX.
const (
	RoleConsumer Role = "consumer"
	RoleSettler  Role = "settler"
	RoleFinance  Role = "finance"
	RoleAgent    Role = "agent"
)

// Connect dials NATS. Once connected it reconnects for ever. A service passes
// nats.RetryOnFailedConnect(true), so that it can also start before NATS does.
func Connect(cfg Config, role Role, log *slog.Logger, extra ...nats.Option) (*nats.Conn, error) {
	if cfg.Replicas < 0 || cfg.Replicas > 5 {
		return nil, fmt.Errorf("NATS_REPLICAS must be 1 to 5, got %d", cfg.Replicas)
	}
	if (cfg.TLSCert == "") != (cfg.TLSKey == "") {
		return nil, errors.New("set both NATS_TLS_CERT and NATS_TLS_KEY, or neither")
	}
	opts := []nats.Option{
		nats.Name("sandmeter-" + string(role)),
		nats.MaxReconnects(-1),
		nats.ReconnectWait(250 * time.Millisecond),
		nats.PingInterval(10 * time.Second),
		nats.IgnoreAuthErrorAbort(),
		// A write that waited out an outage in a buffer would land after its caller had given up on it.
		nats.ReconnectBufSize(-1),
		nats.DisconnectErrHandler(func(_ *nats.Conn, err error) {
			if err != nil {
				log.Warn("lost the connection to NATS; reconnecting", "error", err)
			}
		}),
		nats.ReconnectHandler(func(*nats.Conn) { log.Info("reconnected to NATS") }),
		nats.ErrorHandler(func(_ *nats.Conn, _ *nats.Subscription, err error) { log.Warn("NATS reported an error", "error", err) }),
	}
	if role != RoleAgent {
		opts = append(opts, nats.CustomInboxPrefix("_INBOX_"+string(role)))
	}
	if cfg.Creds != "" {
		opts = append(opts, nats.UserCredentials(cfg.Creds))
	}
	if cfg.TLSCA != "" {
		opts = append(opts, nats.RootCAs(cfg.TLSCA))
	}
	if cfg.TLSCert != "" {
		opts = append(opts, nats.ClientCert(cfg.TLSCert, cfg.TLSKey))
	}
	nc, err := nats.Connect(cfg.URL, append(opts, extra...)...)
	if bad, ok := errors.AsType[*url.Error](err); ok && bad.Op == "parse" {
		// The parser's message repeats the URL, password and all.
		return nil, errors.New("NATS_URL is not a URL such as nats://host:4222")
	}
	if err != nil {
		return nil, fmt.Errorf("connect to NATS at %s: %w", cfg.Hosts(), err)
	}
	return nc, nil
}

// Hosts is the URL without credentials, fit for a log.
func (cfg Config) Hosts() string {
	var hosts []string
	for server := range strings.SplitSeq(cfg.URL, ",") {
		hosts = append(hosts, strings.TrimSpace(server[strings.LastIndex(server, "@")+1:]))
	}
	return strings.Join(hosts, ",")
}

// Connected returns nil while nc can be used, and otherwise says why not.
func Connected(nc *nats.Conn) error {
	if nc.IsConnected() {
		return nil
	}
	if err := nc.LastError(); err != nil {
		return fmt.Errorf("not connected to NATS: %w", err)
	}
	return errors.New("not connected to NATS")
}
