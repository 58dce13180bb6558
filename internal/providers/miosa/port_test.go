package miosa_test

import (
	"fmt"
	"testing"

	"github.com/sandmeter/sandmeter/internal/providers"
	"github.com/sandmeter/sandmeter/internal/providers/httpcall/scripted"
)

func TestPortIsPrivateOrSaysThatItIsNot(t *testing.T) {
	t.Parallel()
	preview := func(port int, visibility string) string {
		return fmt.Sprintf(`{"id":"p","port":%d,"url":"http://127.0.0.1:1","visibility":%q}`, port, visibility)
	}
	made := reply{To: "POST /sandboxes/a/previews", Body: `{"data":` + preview(80, "private") + `}`}
	shared := reply{To: "POST /sandboxes/a/previews/p/share", Body: `{"data":{"expires_at":"2030-01-01T00:00:00Z"},"preview_token":"t"}`}
	const private = "false map[x-miosa-preview-token:t] 2030"
	for name, c := range map[string]struct {
		replies []reply
		want    string
		failure outcome
	}{
		"new":               {[]reply{{Body: `{"data":[` + preview(81, "public") + `]}`}, made, shared}, private, outcome{}},
		"no list":           {[]reply{coded(404, "NOT_FOUND"), made, shared}, private, outcome{}},
		"asked before":      {[]reply{{Body: "[" + preview(80, "private") + "]"}, shared}, private, outcome{}},
		"opened by another": {[]reply{{Body: "[" + preview(80, "public") + "," + preview(80, "private") + "]"}}, "true map[] 1", outcome{}},
		"made public":       {[]reply{{Body: "[]"}, {Body: preview(80, "public")}, {To: "DELETE /sandboxes/a/previews/p"}}, "", outcome{Kind: providers.ErrUnsupported}},
		"refused":           {[]reply{{Body: "[]"}, coded(422, "INVALID_PORT")}, "", refusal(providers.ErrInvalid)},
		"no token":          {[]reply{{Body: "[]"}, made, {Body: "{}"}}, "", scripted.Unclear},
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			client, _ := setup(t, c.replies...)
			opened, err := client.OpenPort(t.Context(), "a", 80)
			scripted.Check(t, err, c.failure)
			if got := fmt.Sprint(opened.Public, opened.Headers, opened.ExpiresAt.Year()); err == nil && got != c.want {
				t.Errorf("got %s, want %s", got, c.want)
			}
		})
	}
}
