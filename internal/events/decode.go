package events

import (
	"bytes"
	"encoding/json"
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

// field is one JSON field of a command.
type field struct {
	name  string
	index []int
	// refused comes from the tag "refuse", and holds any of "absent", "null" and "empty". It is for fields where
	// a caller's unset variable would otherwise lift a guard, or widen a terminate to all that the user has.
	refused []string
}

var fieldsOf = func() map[Op][]field {
	all := map[Op][]field{}
	for _, row := range ops {
		for _, f := range reflect.VisibleFields(reflect.TypeOf(row.command).Elem()) {
			if name, _, _ := strings.Cut(f.Tag.Get("json"), ","); name != "" {
				all[row.op] = append(all[row.op], field{name: name, index: f.Index, refused: strings.Split(f.Tag.Get("refuse"), ",")})
			}
		}
	}
	return all
}()

// DecodeCommand reads and validates a command. Its error is an *[Error] that
// names each field at fault.
//
// It is stricter than encoding/json, which ignores the case of names, lets a
// repeated name win and replaces invalid UTF-8: each of these could run a
// command for another user, or with another budget, than was meant.
func DecodeCommand(op Op, body []byte) (Command, Origin, error) {
	members, err := SplitObject(bytes.TrimPrefix(body, []byte("\ufeff")))
	if err != nil {
		return nil, Origin{}, Errorf(CodeInvalidCommand, "the command must be one JSON object: %v", err)
	}
	origin := originOf(members)
	if !op.Known() {
		known := join(ops, func(r opRow) string { return string(r.op) })
		return nil, origin, Errorf(CodeInvalidCommand, "unknown op %.40q; the ops are %s", op, known)
	}
	command := op.row().newCommand()
	if err := fill(command, members); err != nil {
		return nil, origin, err
	}
	if err := Validate(command); err != nil {
		return nil, origin, err
	}
	return command, origin, nil
}

// fill sets a command's fields from the members of its JSON object.
func fill(command Command, members []Property) error {
	var p problems
	fields := fieldsOf[command.Op()]
	seen := make([]bool, len(fields))
	for _, m := range members {
		i := slices.IndexFunc(fields, func(f field) bool { return f.name == m.Name })
		switch {
		case i < 0:
			p.addf("unknown field %.40q; %s takes %s", m.Name, command.Op(), join(fields, func(f field) string { return f.name }))
		case seen[i]:
			p.addf("%s is given twice", m.Name)
		default:
			seen[i] = true
			fields[i].set(reflect.ValueOf(command).Elem(), m, &p)
		}
	}
	for i, f := range fields {
		if !seen[i] && slices.Contains(f.refused, "absent") {
			p.addf("%s is required; it may be null", f.name)
		}
	}
	return p.err()
}

func (f field) set(command reflect.Value, m Property, p *problems) {
	target := command.FieldByIndex(f.index)
	// encoding/json would take an array of numbers for bytes.
	arrayForBytes := m.Value[0] == '[' && target.Type() == reflect.TypeFor[[]byte]()
	switch {
	case !m.isText():
		p.addf("%s is not valid UTF-8", f.name)
	case string(m.Value) == "null" && slices.Contains(f.refused, "null"):
		p.addf("%s must be given a value or be left out, and not be null", f.name)
	case string(m.Value) == `""` && slices.Contains(f.refused, "empty"):
		p.addf("%s must be given a value or be left out, and not be empty", f.name)
	case arrayForBytes || json.Unmarshal(m.Value, target.Addr().Interface()) != nil:
		p.addf("%s must be %s", f.name, describe(target.Type()))
	}
}

func join[T any](items []T, name func(T) string) string {
	names := make([]string, len(items))
	for i, item := range items {
		names[i] = name(item)
	}
	return strings.Join(names, ", ")
}

// isText is false if decoding would put U+FFFD in place of something, and so make two users or paths one.
func (f Property) isText() bool { return utf8.Valid(f.Value) && !hasLoneSurrogate(f.Value) }

func originOf(members []Property) Origin {
	text := func(name string, valid func(string) bool) string {
		var s string
		i := slices.IndexFunc(members, func(m Property) bool { return m.Name == name })
		if i < 0 || !members[i].isText() || json.Unmarshal(members[i].Value, &s) != nil || !valid(s) {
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
		if t.Elem().Kind() == reflect.String {
			return "an array of strings"
		}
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
