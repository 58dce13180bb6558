package main

import (
	"cmp"
	"errors"
	"fmt"
	"go/ast"
	"go/parser"
	"go/token"
	"path/filepath"
	"reflect"
	"strconv"
	"strings"
	"time"

	"github.com/google/jsonschema-go/jsonschema"

	"github.com/sandmeter/sandmeter/internal/events"
)

// builder makes one message's schema. It stands alone, with no $ref, and is
// draft 7 because that is the one that AsyncAPI tools must read.
type builder struct {
	message
	enums map[string][]any
	errs  []error
}

func (b *builder) root() (*jsonschema.Schema, error) {
	s := b.of(b.typ)
	s.Schema, s.Title, s.Description = "http://json-schema.org/draft-07/schema#", b.name, b.about
	if b.about == "" {
		b.errs = append(b.errs, fmt.Errorf("%s has no description; add one to fields.go", b.name))
	}
	return s, errors.Join(b.errs...)
}

func (b *builder) of(t reflect.Type) *jsonschema.Schema {
	switch t {
	case reflect.TypeFor[time.Time]():
		return &jsonschema.Schema{Type: "string", Format: "date-time"}
	case reflect.TypeFor[[]byte]():
		return &jsonschema.Schema{Type: "string", ContentEncoding: "base64", Pattern: `^[A-Za-z0-9+/]*={0,2}$`}
	case reflect.TypeFor[events.FlagProperties]():
		return &jsonschema.Schema{Type: "object"}
	case reflect.TypeFor[events.Sampled]():
		return orNull(b.of(reflect.TypeFor[events.Sample]()))
	case reflect.TypeFor[events.Op]():
		return &jsonschema.Schema{Type: "string"} // an unknown op gets a result too
	}
	switch t.Kind() {
	case reflect.Pointer:
		return b.of(t.Elem())
	case reflect.Struct:
		return b.object(t)
	case reflect.Slice:
		return &jsonschema.Schema{Type: "array", Items: b.of(t.Elem())}
	case reflect.Map:
		return &jsonschema.Schema{Type: "object", AdditionalProperties: b.of(t.Elem())}
	case reflect.String:
		return &jsonschema.Schema{Type: "string", Enum: b.enums[t.Name()]}
	case reflect.Bool:
		return &jsonschema.Schema{Type: "boolean"}
	case reflect.Int, reflect.Int64, reflect.Uint64:
		return &jsonschema.Schema{Type: "integer"}
	case reflect.Float64:
		return &jsonschema.Schema{Type: "number"}
	}
	b.errs = append(b.errs, fmt.Errorf("%s has no JSON Schema type", t))
	return &jsonschema.Schema{}
}

// object leaves what Sandmeter sends open to more fields, since later versions may add some.
func (b *builder) object(t reflect.Type) *jsonschema.Schema {
	s := &jsonschema.Schema{Type: "object", Properties: map[string]*jsonschema.Schema{}}
	if b.input {
		s.AdditionalProperties = &jsonschema.Schema{Not: &jsonschema.Schema{}}
	}
	for _, f := range reflect.VisibleFields(t) {
		name, omitted, _ := strings.Cut(f.Tag.Get("json"), ",")
		if name == "" {
			continue
		}
		property := b.of(f.Type)
		if omitted == "" {
			s.Required = append(s.Required, name)
			if f.Type.Kind() == reflect.Pointer {
				property = orNull(property)
			}
		}
		about := cmp.Or(fields[t.Name()+"."+name], fields[name])
		if about == nil {
			b.errs = append(b.errs, fmt.Errorf("%s.%s has no description; add one to fields.go", t.Name(), name))
			continue
		}
		property.Description = about.text
		for _, limit := range about.limits {
			limit(property)
		}
		s.Properties[name], s.PropertyOrder = property, append(s.PropertyOrder, name)
	}
	return s
}

func orNull(s *jsonschema.Schema) *jsonschema.Schema {
	s.Type, s.Types = "", []string{s.Type, "null"}
	return s
}

// readEnums gives the string constants of each named type, which reflection cannot list.
func readEnums(dir string) (map[string][]any, error) {
	names, err := filepath.Glob(filepath.Join(dir, "*.go"))
	if len(names) == 0 {
		return nil, errors.Join(err, errors.New("the source of package events is not there; run go generate ./api/... in the repository"))
	}
	enums := map[string][]any{}
	for _, name := range names {
		if strings.HasSuffix(name, "_test.go") {
			continue
		}
		file, err := parser.ParseFile(token.NewFileSet(), name, nil, parser.SkipObjectResolution)
		if err != nil {
			return nil, err
		}
		for node := range ast.Preorder(file) {
			spec, ok := node.(*ast.ValueSpec)
			if !ok || len(spec.Values) != 1 {
				continue
			}
			typ, named := spec.Type.(*ast.Ident)
			literal, plain := spec.Values[0].(*ast.BasicLit)
			if named && plain && literal.Kind == token.STRING && typ.IsExported() {
				value, _ := strconv.Unquote(literal.Value) // the parser has checked it
				enums[typ.Name] = append(enums[typ.Name], value)
			}
		}
	}
	return enums, nil
}
