package events

import (
	"bytes"
	"encoding/json"
	"testing"
)

func TestExactNamesBlanksAllButTheKeysOfLabels(t *testing.T) {
	const body = ` {"Seq":1e+3,"d\u0041ta":[{"ſeq":"A\"\\","labels":{"Org":{"X":null}}},true],"labels":{},"Z" : -0.5}`
	const want = ` {"---":1e+3,"---------":[{"----":"A\"\\","labels":{"Org":{"X":null}}},true],"labels":{},"-" : -0.5}`
	if got := exactNames([]byte(body)); string(got) != want {
		t.Errorf("got  %s\nwant %s", got, want)
	}
}

func FuzzSplitObjectAgreesWithEncodingJSON(f *testing.F) {
	for _, body := range writtenReadings(f) {
		f.Add(body)
	}
	for _, body := range []string{``, `{}`, `[]`, `{"a":1,}`, `{} x`, ` { "\u0061" : [ 1E-2 , "]\\" , { } ] , "a" : false } `} {
		f.Add([]byte(body))
	}
	f.Fuzz(func(t *testing.T, body []byte) {
		body = bytes.ToValidUTF8(body, nil)
		var want map[string]json.RawMessage
		valid := json.Unmarshal(body, &want) == nil && want != nil
		properties, err := SplitObject(body)
		got := map[string]json.RawMessage{}
		for _, p := range properties {
			got[p.Name] = p.Value
		}
		if (err == nil) != valid || len(got) != len(want) || json.Valid(exactNames(body)) != json.Valid(body) {
			t.Fatalf("%s gave %s, %v; want %s", body, got, err, want)
		}
		for name, value := range want {
			if !bytes.Equal(got[name], value) {
				t.Fatalf("%s: %s is %s, want %s", body, name, got[name], value)
			}
		}
	})
}
