package rollout

import (
	"bytes"
	"encoding/json"
	"errors"
	"io"
	"net/http"
	"slices"
	"strings"
)

// maxFlagsReply is far above the evaluation of every flag of a large project.
const maxFlagsReply = 16 << 20

var (
	errPastQuota    = errors.New("the PostHog project is past its quota of flag requests")
	errNotEvaluated = errors.New("PostHog failed to evaluate the flag")
)

// replyChecker is the library's transport. It fails an evaluation that has status 200 and no
// verdict in it. The library would take that for a flag that is off, which would move every
// user to the control's provider without their files.
type replyChecker struct {
	next http.RoundTripper
	flag string
}

func (c replyChecker) RoundTrip(req *http.Request) (*http.Response, error) {
	resp, err := c.next.RoundTrip(req)
	if err != nil || resp.StatusCode != http.StatusOK || !strings.HasSuffix(req.URL.Path, "/flags/") {
		return resp, err
	}
	defer resp.Body.Close()
	body, err := io.ReadAll(io.LimitReader(resp.Body, maxFlagsReply))
	if err == nil {
		err = c.check(body)
	}
	if err != nil {
		return nil, err
	}
	checked := *resp
	checked.Body = io.NopCloser(bytes.NewReader(body))
	return &checked, nil
}

func (c replyChecker) check(body []byte) error {
	var reply struct {
		// PostHog sends the first spelling, and its library knows only the second.
		QuotaLimited      []string `json:"quotaLimited"`
		QuotaLimitedSnake []string `json:"quota_limited"`
		Errors            bool     `json:"errorsWhileComputingFlags"`
		Flags             map[string]struct {
			Failed bool `json:"failed"`
		} `json:"flags"`
	}
	if json.Unmarshal(body, &reply) != nil {
		return errors.New("PostHog's reply is not an evaluation of flags")
	}
	flag, present := reply.Flags[c.flag]
	switch {
	case slices.Contains(slices.Concat(reply.QuotaLimited, reply.QuotaLimitedSnake), "feature_flags"):
		return errPastQuota
	case flag.Failed, reply.Errors && !present:
		return errNotEvaluated
	}
	return nil
}
