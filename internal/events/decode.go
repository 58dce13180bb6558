package events

import (
	"bytes"
	"encoding/json"
	"errors"
	"io"
	"reflect"
	"slices"
	"strings"
	"unicode/utf8"
)

// Origin is what could be read of who sent a command, valid or not. A field
// that is missing or unusable is empty.
type Origin struct {
	ID, UserID, SessionID string
}

// shape is one op's type, and where each JSON name lives in it.
type shape struct {
	typ    reflect.Type
	names  []string
	fields map[string][]int
}

var shapes = func() map[Op]shape {
	all := map[Op]shape{}
	for _, c := range Commands() {
		s := shape{typ: reflect.TypeOf(c).Elem(), fields: map[string][]int{}}
		for _, f := range reflect.VisibleFields(s.typ) {
			if name, _, _ := strings.Cut(f.Tag.Get("json"), ","); name != "" {
				s.names = append(s.names, name)
				s.fields[name] = f.Index
			}
		}
		all[c.Op()] = s
	}
	return all
}()

// Known reports whether the op exists.
func (op Op) Known() bool {
	_, ok := shapes[op]
	return ok
}

// DecodeCommand reads and validates a command. Its error is an *[Error] that
// names each field at fault.
//
// It is stricter than encoding/json, which ignores the case of names, lets a
// repeated name win and replaces invalid UTF-8: each of these could run a
// command for another user, or with another budget, than was meant.
func DecodeCommand(op Op, body []byte) (Command, Origin, error) {
	members, err := splitObject(body)
	if err != nil {
		return nil, Origin{}, Errorf(CodeInvalidCommand, "the command must be one JSON object: %v", err)
	}
	origin := originOf(members)
	s, ok := shapes[op]
	if !ok {
		var ops []string
		for _, c := range Commands() {
			ops = append(ops, string(c.Op()))
		}
		return nil, origin, Errorf(CodeInvalidCommand, "unknown op %.40q; the ops are %s", op, strings.Join(ops, ", "))
	}

	var p problems
	value := reflect.New(s.typ)
	seen := make([]string, 0, len(s.names))
	for _, m := range members {
		index, known := s.fields[m.name]
		switch {
		case !known:
			p.addf("unknown field %.40q; %s takes %s", m.name, op, strings.Join(s.names, ", "))
		case slices.Contains(seen, m.name):
			p.addf("%s is given twice", m.name)
		case !m.isText():
			p.addf("%s is not valid UTF-8", m.name)
		case op == OpTerminate && m.name == "session_id" && string(m.value) == "null":
			// A caller's unset variable must not widen a terminate to everything the user has.
			p.addf("session_id must be a session's ID, or be left out to destroy all the user's sandboxes")
		case m.name == "expect_sandbox" && string(m.value) == `""`:
			// Nor may it lift the guard.
			p.addf("expect_sandbox must be a sandbox's identity, or be left out")
		default:
			seen = append(seen, m.name)
			field := value.Elem().FieldByIndex(index)
			// No field is an array, but encoding/json takes one of numbers for bytes.
			if m.value[0] == '[' || json.Unmarshal(m.value, field.Addr().Interface()) != nil {
				p.addf("%s must be %s", m.name, describe(field.Type()))
			}
		}
	}
	if err := p.err(); err != nil {
		return nil, origin, err
	}
	command, _ := reflect.TypeAssert[Command](value)
	if err := Validate(command); err != nil {
		return nil, origin, err
	}
	return command, origin, nil
}

type member struct {
	name  string
	value json.RawMessage
}

// isText is false if decoding would put U+FFFD in place of something, and so make two users or paths one.
func (m member) isText() bool { return utf8.Valid(m.value) && !hasLoneSurrogate(m.value) }

func splitObject(body []byte) ([]member, error) {
	dec := json.NewDecoder(bytes.NewReader(bytes.TrimPrefix(body, []byte("\ufeff"))))
	if token, err := dec.Token(); err != nil || token != json.Delim('{') {
		return nil, errors.New("it does not start with {")
	}
	var members []member
	for dec.More() {
		token, err := dec.Token()
		if err != nil {
			return nil, err
		}
		var m member
		m.name, _ = token.(string)
		if err := dec.Decode(&m.value); err != nil {
			return nil, err
		}
		members = append(members, m)
	}
	if _, err := dec.Token(); err != nil {
		return nil, errors.New("it does not end with }")
	}
	if _, err := dec.Token(); !errors.Is(err, io.EOF) {
		return nil, errors.New("something follows it")
	}
	return members, nil
}

func originOf(members []member) Origin {
	text := func(name string, valid func(string) bool) string {
		var s string
		i := slices.IndexFunc(members, func(m member) bool { return m.name == name })
		if i < 0 || !members[i].isText() || json.Unmarshal(members[i].value, &s) != nil || !valid(s) {
			return ""
		}
		return s
	}
	return Origin{ID: text("id", ValidID), UserID: text("user_id", ValidUserID), SessionID: text("session_id", ValidID)}
}

func describe(t reflect.Type) string {
	switch t.Kind() {
	case reflect.Pointer:
		return describe(t.Elem())
	case reflect.String:
		return "a string"
	case reflect.Bool:
		return "true or false"
	case reflect.Slice:
		return "a string of padded standard base64"
	case reflect.Map:
		if t.Elem().Kind() == reflect.String {
			return "an object of strings"
		}
		return "an object"
	default:
		return "a whole number that fits 64 bits"
	}
}

// Marshal encodes a message compactly. Unlike json.Marshal it leaves <, > and &
// alone, which would otherwise grow sixfold towards the size limit of a message.
func Marshal[T any](message T) ([]byte, error) {
	var buf bytes.Buffer
	enc := json.NewEncoder(&buf)
	enc.SetEscapeHTML(false)
	if err := enc.Encode(message); err != nil {
		return nil, err
	}
	return bytes.TrimSuffix(buf.Bytes(), []byte("\n")), nil
}
