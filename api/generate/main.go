// Command generate writes the JSON Schemas and the AsyncAPI document from the
// types in package events, and the TypeScript client's types from those schemas.
//
// Names, types, what is required and the values of enumerations come from those
// types. Descriptions and limits come from fields.go, and a field that has no
// entry there fails the generation.
package main

//go:generate go run .

import (
	"encoding/json"
	"log"
	"os"
	"path/filepath"
	"reflect"

	"github.com/google/jsonschema-go/jsonschema"

	"github.com/sandmeter/sandmeter/internal/events"
)

// Paths are relative to this package, where go generate and go test both run.
const (
	apiDir    = ".."
	eventsDir = "../../internal/events"
)

func main() {
	files, err := generate()
	if err != nil {
		log.Fatal(err)
	}
	for name, content := range files {
		if err := os.WriteFile(filepath.Join(apiDir, name), content, 0o644); err != nil {
			log.Fatal(err)
		}
	}
}

// message is one JSON message of the wire format.
type message struct {
	name, about string
	typ         reflect.Type
	// input is for what agents send, in which an unknown field is refused.
	input bool
}

func messages() []message {
	all := []message{
		{"result", "The one answer to a command.", reflect.TypeFor[events.Result](), false},
		{"usage_event", "A stretch of one sandbox's life, its cost, and who held it, as a CloudEvent.", reflect.TypeFor[events.UsageEvent](), false},
		{"adjustment_event", "A credit or charge posted by finance, as a CloudEvent.", reflect.TypeFor[events.AdjustmentEvent](), false},
		{"close_event", "One part of the closing of a month, as a CloudEvent.", reflect.TypeFor[events.CloseEvent](), false},
		{"acceptance_event", "A record that some of the ledger's warnings have been dealt with, as a CloudEvent.", reflect.TypeFor[events.AcceptanceEvent](), false},
		{"commit_event", "Posts, all at once, events that were staged, as a CloudEvent.", reflect.TypeFor[events.CommitEvent](), false},
		{"terminal_resize", "A terminal's new size.", reflect.TypeFor[events.TerminalSize](), true},
		{"terminal_reply", "The answer to a terminal's input or resize.", reflect.TypeFor[events.TerminalReply](), false},
	}
	for _, c := range events.Commands() {
		all = append(all, message{commandName(c.Op()), c.Op().Summary(), reflect.TypeOf(c).Elem(), true})
	}
	return all
}

func commandName(op events.Op) string { return "command_" + string(op) }

func schemaPath(name string) string { return "schemas/" + name + ".json" }

// generate gives each file's content by its path under api.
func generate() (map[string][]byte, error) {
	enums, err := readEnums(eventsDir)
	if err != nil {
		return nil, err
	}
	files, schemas := map[string][]byte{}, map[string]*jsonschema.Schema{}
	for _, m := range messages() {
		if schemas[m.name], err = (&builder{enums: enums, message: m}).root(); err == nil {
			files[schemaPath(m.name)], err = indented(schemas[m.name])
		}
		if err != nil {
			return nil, err
		}
	}
	files[typeScriptDir+"wire.ts"] = wireTypes(schemas)
	if files[typeScriptDir+"scripts.ts"], err = clientScripts(); err != nil {
		return nil, err
	}
	files["asyncapi.json"], err = indented(newDocument())
	return files, err
}

func indented[T any](value T) ([]byte, error) {
	content, err := json.MarshalIndent(value, "", "  ")
	return append(content, '\n'), err
}
