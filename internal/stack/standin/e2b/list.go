package e2b

import (
	"encoding/base64"
	"net/http"
	"net/url"
	"strconv"
	"strings"
	"time"

	"github.com/sandmeter/sandmeter/internal/stack/standin"
	"github.com/sandmeter/sandmeter/internal/stack/standin/cloud"
	"github.com/sandmeter/sandmeter/internal/stack/standin/loopback"
)

// metadataFilter decodes twice more what the query string has decoded once.
func metadataFilter(text string) (map[string]string, *refusal) {
	if text == "" {
		return nil, nil
	}
	bad := cloud.Refuse(http.StatusBadRequest, "", "Error parsing metadata")
	text, err := url.QueryUnescape(text)
	if err != nil {
		return nil, bad
	}
	pairs := map[string]string{}
	for pair := range strings.SplitSeq(text, "&") {
		key, value, _ := strings.Cut(pair, "=")
		key, keyErr := url.QueryUnescape(key)
		value, valueErr := url.QueryUnescape(value)
		if strings.Count(pair, "=") != 1 || keyErr != nil || valueErr != nil {
			return nil, bad
		}
		pairs[key] = value
	}
	return pairs, nil
}

type e2bQuery struct {
	state     standin.State
	metadata  map[string]string
	limit     int
	ascending bool
	cursor    int64
	since     time.Time
}

func (q *e2bQuery) read(x *exchange) (no *refusal) {
	invalid := func(name string) *refusal { return cloud.Refuse(http.StatusBadRequest, "", "Invalid "+name) }
	switch state := x.Query("state"); state {
	case "running", "paused":
		q.state = standin.State(state)
	case "", "running,paused", "paused,running":
	default:
		return invalid("state")
	}
	if q.limit, q.ascending = x.Number("limit", 100), x.Query("order") == "asc"; q.limit < 1 || q.limit > 100 {
		return invalid("limit")
	}
	var err error
	if token := x.Query("nextToken"); token != "" {
		text, _ := base64.URLEncoding.DecodeString(token)
		if q.cursor, err = strconv.ParseInt(string(text), 10, 64); err != nil {
			return invalid("nextToken")
		}
	}
	if since := x.Query("startedAfter"); since != "" {
		if q.since, err = time.Parse(time.RFC3339, since); err != nil {
			return invalid("startedAfter")
		}
	}
	q.metadata, no = metadataFilter(x.Query("metadata"))
	return no
}

func (e *Server) list(x *exchange) *refusal {
	var q e2bQuery
	if no := q.read(x); no != nil {
		return no
	}
	e.Mu.Lock()
	all, rows := e.Lookup(q.state, q.metadata), []object{}
	if q.state != standin.StatePaused {
		x.W.Header().Set("X-Total-Running", strconv.Itoa(len(e.Lookup(standin.StateRunning, q.metadata))))
	}
	if template := x.Query("template"); template != "" || !q.since.IsZero() {
		all = loopback.Keep(all, func(sb *sandbox) bool {
			return (template == "" || template == sb.Template || template == "tpl"+sb.Template) && !e.Skewed(sb.RunStarted).Before(q.since)
		})
	}
	if q.ascending {
		all = all[cloud.Position(all, q.cursor+1):]
	} else if q.cursor > 0 {
		all = all[:cloud.Position(all, q.cursor)]
	}
	page := cloud.Window(all, 0, cloud.Capped(q.limit, e.Common().PageSize), !q.ascending)
	for _, sb := range page {
		rows = append(rows, e.listed(sb))
	}
	if len(page) < len(all) {
		x.W.Header().Set("X-Next-Token", base64.URLEncoding.EncodeToString(strconv.AppendInt(nil, page[len(page)-1].Order, 10)))
	}
	e.Mu.Unlock()
	loopback.WriteJSON(x.W, http.StatusOK, rows)
	return nil
}
