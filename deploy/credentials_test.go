package deploy_test

import (
	"crypto/ed25519"
	"crypto/rand"
	"crypto/x509"
	"crypto/x509/pkix"
	"encoding/pem"
	"errors"
	"fmt"
	"net"
	"os"
	"path/filepath"
	"testing"
	"time"

	"github.com/nats-io/jwt/v2"
	"github.com/nats-io/nats.go"
	"github.com/nats-io/nats.go/jetstream"
	"github.com/nats-io/nkeys"

	"github.com/sandmeter/sandmeter/internal/streams"
	"github.com/sandmeter/sandmeter/internal/test/testenv"
)

func file(t *testing.T, content []byte) string {
	t.Helper()
	path := filepath.Join(t.TempDir(), "file")
	check(t, os.WriteFile(path, content, 0o600))
	return path
}

func serve(t *testing.T, format string, args ...any) string {
	t.Helper()
	return testenv.NATS(t, testenv.ConfigFile(file(t, fmt.Appendf(nil, format, args...)))).URL()
}

// startSettler does with NATS what a settler does first.
func startSettler(t *testing.T, cfg streams.Config) error {
	t.Helper()
	nc, err := streams.Connect(cfg, streams.RoleSettler, testenv.Logger(t), nats.Timeout(testenv.Patience))
	if err != nil {
		return err
	}
	defer nc.Close()
	js, err := jetstream.New(nc, jetstream.WithDefaultTimeout(testenv.Patience))
	check(t, err)
	check(t, streams.Ensure(t.Context(), js, 1, streams.Usage()))
	return nil
}

func keyPair(t *testing.T, kind nkeys.PrefixByte) (nkeys.KeyPair, string) {
	t.Helper()
	pair, err := nkeys.CreatePair(kind)
	check(t, err)
	public, err := pair.PublicKey()
	check(t, err)
	return pair, public
}

func sign(t *testing.T, claims jwt.Claims, signer nkeys.KeyPair) string {
	t.Helper()
	token, err := claims.Encode(signer)
	check(t, err)
	return token
}

func credentialsFile(t *testing.T, account nkeys.KeyPair) string {
	t.Helper()
	pair, public := keyPair(t, nkeys.PrefixByteUser)
	seed, err := pair.Seed()
	check(t, err)
	creds, err := jwt.FormatUserConfig(sign(t, jwt.NewUserClaims(public), account), seed)
	check(t, err)
	return file(t, creds)
}

func TestCredentialsFile(t *testing.T) {
	t.Parallel()
	operator, operatorID := keyPair(t, nkeys.PrefixByteOperator)
	_, systemID := keyPair(t, nkeys.PrefixByteAccount)
	account, accountID := keyPair(t, nkeys.PrefixByteAccount)
	stranger, _ := keyPair(t, nkeys.PrefixByteAccount)
	claims := jwt.NewAccountClaims(accountID)
	claims.Limits.DiskStorage = jwt.NoLimit
	url := serve(t, "operator: %q\nsystem_account: %q\nresolver: MEMORY\nresolver_preload: {%q: %q, %q: %q}\n",
		sign(t, jwt.NewOperatorClaims(operatorID), operator), systemID,
		systemID, sign(t, jwt.NewAccountClaims(systemID), operator), accountID, sign(t, claims, operator))

	check(t, startSettler(t, streams.Config{URL: url, Creds: credentialsFile(t, account)}))
	for what, creds := range map[string]string{"no file": "", "another account's file": credentialsFile(t, stranger)} {
		if err := startSettler(t, streams.Config{URL: url, Creds: creds}); !errors.Is(err, nats.ErrAuthorization) {
			t.Errorf("with %s: got %v, want an authorization error", what, err)
		}
	}
}

type certificate struct {
	cert              *x509.Certificate
	key               ed25519.PrivateKey
	certFile, keyFile string
}

// issue makes a certificate for loopback or, with no issuer, an authority.
func issue(t *testing.T, issuer *certificate) *certificate {
	t.Helper()
	public, key, err := ed25519.GenerateKey(rand.Reader)
	check(t, err)
	c := &certificate{key: key, cert: &x509.Certificate{
		Subject: pkix.Name{CommonName: rand.Text()}, IPAddresses: []net.IP{net.IPv4(127, 0, 0, 1)},
		NotBefore: time.Now().Add(-time.Hour), NotAfter: time.Now().Add(time.Hour),
		IsCA: issuer == nil, BasicConstraintsValid: true,
	}}
	if issuer == nil {
		issuer = c
	}
	certDER, err := x509.CreateCertificate(rand.Reader, c.cert, issuer.cert, public, issuer.key)
	check(t, err)
	keyDER, err := x509.MarshalPKCS8PrivateKey(key)
	check(t, err)
	c.certFile = file(t, pem.EncodeToMemory(&pem.Block{Type: "CERTIFICATE", Bytes: certDER}))
	c.keyFile = file(t, pem.EncodeToMemory(&pem.Block{Type: "PRIVATE KEY", Bytes: keyDER}))
	return c
}

func TestTLS(t *testing.T) {
	t.Parallel()
	ca, otherCA := issue(t, nil), issue(t, nil)
	host, client, stranger := issue(t, ca), issue(t, ca), issue(t, otherCA)
	const conf = "tls {cert_file: %q, key_file: %q, ca_file: %q, verify: %t, timeout: 60}\n"
	oneWay := serve(t, conf, host.certFile, host.keyFile, ca.certFile, false)
	mutual := serve(t, conf, host.certFile, host.keyFile, ca.certFile, true)

	for what, c := range map[string]struct {
		cfg      streams.Config
		connects bool
	}{
		"trusted server":           {streams.Config{URL: oneWay, TLSCA: ca.certFile}, true},
		"untrusted server":         {streams.Config{URL: oneWay, TLSCA: otherCA.certFile}, false},
		"server without TLS":       {streams.Config{URL: testenv.NATS(t).URL(), TLSCA: ca.certFile}, false},
		"mutual":                   {streams.Config{URL: mutual, TLSCA: ca.certFile, TLSCert: client.certFile, TLSKey: client.keyFile}, true},
		"mutual, no certificate":   {streams.Config{URL: mutual, TLSCA: ca.certFile}, false},
		"mutual, untrusted client": {streams.Config{URL: mutual, TLSCA: ca.certFile, TLSCert: stranger.certFile, TLSKey: stranger.keyFile}, false},
	} {
		if err := startSettler(t, c.cfg); (err == nil) != c.connects {
			t.Errorf("%s: got %v, want connected to be %t", what, err, c.connects)
		}
	}
}
