package main

import (
	"regexp"
	"strings"

	"github.com/google/jsonschema-go/jsonschema"

	"github.com/sandmeter/sandmeter/internal/events"
)

// document is as much of AsyncAPI 3.0 as we use. It describes Sandmeter, so a command is received.
type document struct {
	AsyncAPI           string               `json:"asyncapi"`
	Info               map[string]string    `json:"info"`
	DefaultContentType string               `json:"defaultContentType"`
	Servers            map[string]server    `json:"servers"`
	Channels           map[string]channel   `json:"channels"`
	Operations         map[string]operation `json:"operations"`
}

type server struct {
	Host     string `json:"host"`
	Protocol string `json:"protocol"`
}

type channel struct {
	// Address is null for a reply, which goes to the request's own inbox.
	Address     *string              `json:"address"`
	Description string               `json:"description"`
	Parameters  map[string]parameter `json:"parameters,omitempty"`
	Messages    map[string]payload   `json:"messages"`
}

type parameter struct {
	Description string `json:"description"`
}

// payload is a message. One with no Payload is raw bytes.
type payload struct {
	ContentType string             `json:"contentType,omitempty"`
	Headers     *jsonschema.Schema `json:"headers,omitempty"`
	Payload     *ref               `json:"payload,omitempty"`
}

type operation struct {
	Action  string `json:"action"`
	Channel ref    `json:"channel"`
	Reply   *reply `json:"reply,omitempty"`
}

type reply struct {
	Channel ref `json:"channel"`
}

type ref struct {
	To string `json:"$ref"`
}

var (
	placeholder = regexp.MustCompile(`\{(\w+)\}`)
	parameters  = map[string]string{
		"id": "The command's ID.", "op": "The command's op.", "provider": "miosa or e2b.",
		"sandbox_id": "The provider's ID for the sandbox.", "adjustment_id": "The adjustment's ID, or a tilde and a hash of one that is free text.",
	}
)

func newDocument() *document {
	d := &document{
		AsyncAPI: "3.0.0", DefaultContentType: "application/json",
		Info: map[string]string{
			"title": "Sandmeter", "version": "1",
			"description": "Cloud sandboxes for agents over NATS JetStream, and what they cost. Only JetStream's publish ack proves that a command was accepted.",
		},
		Servers:  map[string]server{"local": {Host: "127.0.0.1:4222", Protocol: "nats"}},
		Channels: map[string]channel{}, Operations: map[string]operation{},
	}
	for _, c := range events.Commands() {
		d.receives(commandName(c.Op()), events.CommandSubject(c.Op()), c.Op().Summary(), "result", asJSON(commandName(c.Op())))
	}
	const digest = "Identifies the command that this belongs to, among those sent under one ID."
	result := asJSON("result")
	result.Headers = headers(map[string]*field{events.HeaderDigest: is(digest)})
	d.sends("result", events.ResultSubject("{id}"), "One for each command, kept for 24 hours in "+events.StreamResults+".", result)
	d.sends("output", events.OutputSubject("{id}"), "The exact output of an exec or terminal, all stored in "+events.StreamOutput+" before its result. A range may come twice.",
		asBytes(headers(map[string]*field{
			events.HeaderStream: is("A terminal takes input after its one empty ready message.", oneOf(string(events.Stdout), string(events.Stderr), string(events.Ready))),
			events.HeaderOffset: is("Where the first byte lies in its stream, from 0.", like(`^[0-9]+$`)),
			events.HeaderDigest: is(digest),
		}, events.HeaderStream, events.HeaderOffset)))
	d.sends("dead", events.DeadPrefix+"{op}", "Refused commands as they were sent, kept for 30 days in "+events.StreamDead+".",
		asBytes(headers(map[string]*field{
			events.HeaderReason:    is("Why it was refused."),
			events.HeaderCode:      is("The cause, for a program: invalid_command, unknown_op, no_id or id_in_use."),
			events.HeaderTruncated: is("Its size in bytes, if it was cut to fit.", like(`^[0-9]+$`)),
		}, events.HeaderReason)))
	d.sends("usage_event", events.UsageSubject("{provider}", "{sandbox_id}"), "Readings, kept for ever in "+events.StreamUsage+".", asJSON("usage_event"))
	d.sends("adjustment_event", strings.Replace(events.FinanceSubjects, "*", "{adjustment_id}", 1), "Finance's adjustments, kept for ever in "+events.StreamUsage+".", asJSON("adjustment_event"))
	d.sends("close_event", events.CloseSubject, "The closes of months, kept for ever.", asJSON("close_event"))
	d.sends("acceptance_event", events.AcceptanceSubject, "Accepted warnings, kept for ever.", asJSON("acceptance_event"))
	d.sends("commit_event", events.CommitSubject, "An event with the header "+events.HeaderBatch+" counts only once a commit here names its batch.", asJSON("commit_event"))
	d.receives("terminal_input", events.TerminalInputSubject("{id}"), "Raw input, as a NATS request.", "terminal_reply", asBytes(nil))
	d.receives("terminal_resize", events.TerminalResizeSubject("{id}"), "A new size, as a NATS request.", "terminal_reply", asJSON("terminal_resize"))
	d.Channels["terminal_reply"] = channel{Description: "The request's reply subject.", Messages: map[string]payload{"terminal_reply": asJSON("terminal_reply")}}
	return d
}

func (d *document) sends(name, address, about string, p payload) {
	c := channel{Address: &address, Description: about, Parameters: map[string]parameter{}, Messages: map[string]payload{name: p}}
	for _, match := range placeholder.FindAllStringSubmatch(address, -1) {
		c.Parameters[match[1]] = parameter{parameters[match[1]]}
	}
	d.Channels[name], d.Operations[name] = c, operation{Action: "send", Channel: channelRef(name)}
}

func (d *document) receives(name, address, about, answer string, p payload) {
	d.sends(name, address, about, p)
	d.Operations[name] = operation{Action: "receive", Channel: channelRef(name), Reply: &reply{channelRef(answer)}}
}

func channelRef(name string) ref { return ref{"#/channels/" + name} }

func asJSON(schema string) payload { return payload{Payload: &ref{"./" + schemaPath(schema)}} }

func asBytes(headers *jsonschema.Schema) payload {
	return payload{ContentType: "application/octet-stream", Headers: headers}
}

func headers(all map[string]*field, required ...string) *jsonschema.Schema {
	s := &jsonschema.Schema{Type: "object", Required: required, Properties: map[string]*jsonschema.Schema{}}
	for name, f := range all {
		s.Properties[name] = text(f.limits...)
		s.Properties[name].Description = f.text
	}
	return s
}
