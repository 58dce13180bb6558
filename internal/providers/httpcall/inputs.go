package httpcall

import (
	"fmt"
	"net/url"
	"strings"
	"time"
	"unicode/utf8"

	"github.com/sandmeter/sandmeter/internal/providers"
)

// BaseURL checks the setting of that name, and gives it without a final slash.
// The error leaves out the value, which may hold a password.
func BaseURL(setting, value string) (string, error) {
	value = strings.TrimRight(strings.TrimSpace(value), "/")
	u, err := url.Parse(value)
	if err != nil || (u.Scheme != "http" && u.Scheme != "https") || u.Hostname() == "" ||
		u.User != nil || strings.ContainsAny(value, "?#") {
		return "", fmt.Errorf("%s must be an http:// or https:// URL with no user, query or fragment", setting)
	}
	return value, nil
}

// Key checks the setting of that name, and gives it without the space around it.
func Key(setting, value string) (string, error) {
	value = strings.TrimSpace(value)
	if value == "" {
		return "", fmt.Errorf("%s is not set", setting)
	}
	if strings.ContainsFunc(value, func(r rune) bool { return r <= ' ' || r > '~' }) {
		return "", fmt.Errorf("%s holds a space or a character that no key has: copy the key again", setting)
	}
	return value, nil
}

// CheckID refuses an ID that could change the meaning of a URL or header. No sandbox has one.
func (c *Caller) CheckID(call, id string) error {
	foreign := func(r rune) bool { return !Alphanumeric(r) && r != '-' && r != '_' }
	if id == "" || len(id) > 128 || strings.ContainsFunc(id, foreign) {
		return c.Unsent(call, providers.ErrNotFound, "malformed_id")
	}
	return nil
}

// Alphanumeric reports whether r is an ASCII letter or digit.
func Alphanumeric(r rune) bool {
	return 'a' <= r && r <= 'z' || 'A' <= r && r <= 'Z' || '0' <= r && r <= '9'
}

// CheckScript refuses what JSON would silently alter, or no process can be given.
func (c *Caller) CheckScript(call, script string, env map[string]string) error {
	isText := func(s string) bool { return utf8.ValidString(s) && !strings.Contains(s, "\x00") }
	if !isText(script) {
		return c.Unsent(call, providers.ErrInvalid, "script_is_not_text")
	}
	for name, value := range env {
		if name == "" || strings.Contains(name, "=") || !isText(name) || !isText(value) {
			return c.Unsent(call, providers.ErrInvalid, "env_is_not_text")
		}
	}
	return nil
}

// Seconds rounds d up to whole seconds, from 1 to limit: to a provider, 0 means now or never.
func Seconds(d, limit time.Duration) int {
	return int((min(max(d, time.Second), limit) + time.Second - 1) / time.Second)
}
