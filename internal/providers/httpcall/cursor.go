package httpcall

import (
	"strconv"
	"strings"

	"github.com/sandmeter/sandmeter/internal/providers"
)

// MaxPages ends a listing whose provider never would: a million rows, at 100 a page.
const MaxPages = 10_000

// Cursor is a place in a listing.
type Cursor struct {
	// Page counts from 1.
	Page int
	// Token is whatever the client has to remember from the page before.
	Token string
}

// ParseCursor reads what [Cursor.Next] gave, or "" for the first page.
func (c *Caller) ParseCursor(call, text string) (Cursor, error) {
	if text == "" {
		return Cursor{Page: 1}, nil
	}
	number, token, _ := strings.Cut(text, ":")
	page, err := strconv.Atoi(number)
	switch {
	case err != nil || page < 1:
		return Cursor{}, c.Unsent(call, providers.ErrInvalid, "malformed_cursor")
	case page > MaxPages:
		return Cursor{}, c.Endless(call)
	}
	return Cursor{page, token}, nil
}

// Next is the cursor of the following page.
func (c Cursor) Next(token string) string { return strconv.Itoa(c.Page+1) + ":" + token }

// Endless is the failure of a listing that makes no progress. Ending it quietly
// would pass off a part as the whole.
func (c *Caller) Endless(call string) *providers.Error {
	e := c.Unsent(call, providers.ErrUnavailable, "endless_paging")
	e.Permanent = true
	return e
}
