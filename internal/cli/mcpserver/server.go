// Package mcpserver gives an MCP host one user's sandbox, as eight tools.
//
// Whatever a tool answers goes into a model's context. So answers are short plain
// text that says where the rest is, and every error says what to do next.
package mcpserver

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"maps"
	"sync"

	"github.com/modelcontextprotocol/go-sdk/mcp"

	"github.com/sandmeter/sandmeter/client"
	"github.com/sandmeter/sandmeter/internal/cli/notice"
	"github.com/sandmeter/sandmeter/internal/events"
	"github.com/sandmeter/sandmeter/internal/ops"
)

const instructions = `These tools work in a remote Linux sandbox, not on the user's own machine. Relative paths start at its home folder, ` +
	`whose files are kept between conversations. Time in the sandbox costs money, so cancel servers that you no longer need. ` +
	`A line that begins with "notice:" says that the sandbox or its files have changed: read it before you go on.`

// noArguments is spelt out because an inferred schema would lack "properties", which some models' APIs require.
var noArguments = json.RawMessage(`{"type": "object", "properties": {}, "additionalProperties": false}`)

// Server is the tools, for one host.
type Server struct {
	hold hold
	jobs jobs
	// life ends when serving does. What a tool leaves running belongs to it.
	life context.Context

	told    notice.Once
	mu      sync.Mutex
	notices []string
}

// New does no I/O. The options' budget covers all the sessions that the server opens.
func New(userID string, options client.SessionOptions) *Server {
	return &Server{hold: hold{userID: userID, options: options, turn: make(chan struct{}, 1)}}
}

// Observe must see every result of the client. What it learns goes out with the next answer.
func (s *Server) Observe(result *client.Result) {
	s.hold.observe(result)
	s.mu.Lock()
	defer s.mu.Unlock()
	s.notices = append(s.notices, s.told.Of(result)...)
}

// Serve answers the host until it goes or ctx ends. Call [Server.Release] afterwards.
func (s *Server) Serve(ctx context.Context, c *client.Client, transport mcp.Transport) error {
	life, end := context.WithCancel(ctx)
	defer s.jobs.running.Wait()
	defer end()
	s.hold.client, s.life = c, life
	server := mcp.NewServer(&mcp.Implementation{Name: "sandmeter", Version: ops.Version()}, &mcp.ServerOptions{Instructions: instructions})
	server.AddReceivingMiddleware(dropNulls, explainSchemaErrors)
	readOnly := &mcp.ToolAnnotations{ReadOnlyHint: true}
	addTool(s, server, &mcp.Tool{Name: "exec", Description: execDescription}, s.exec)
	addTool(s, server, &mcp.Tool{Name: "status", Description: statusDescription, Annotations: readOnly}, s.status)
	addTool(s, server, &mcp.Tool{Name: "cancel", Description: cancelDescription}, s.cancel)
	addTool(s, server, &mcp.Tool{Name: "read_file", Description: readDescription, Annotations: readOnly}, s.readFile)
	addTool(s, server, &mcp.Tool{Name: "write_file", Description: writeDescription}, s.writeFile)
	addTool(s, server, &mcp.Tool{Name: "list_files", Description: listDescription, Annotations: readOnly}, s.listFiles)
	addTool(s, server, &mcp.Tool{Name: "port", Description: portDescription}, s.port)
	addTool(s, server, &mcp.Tool{Name: "usage", Description: usageDescription, Annotations: readOnly, InputSchema: noArguments}, s.usage)
	return server.Run(ctx, transport)
}

// Release closes the session, if one is open, and gives the cost of all that there have been.
func (s *Server) Release(ctx context.Context) (client.Cost, error) { return s.hold.release(ctx) }

// answer is a tool's blocks of text. A file's content has one to itself, so that nothing is mistaken for part of it.
type answer []string

func say(format string, args ...any) answer { return answer{fmt.Sprintf(format, args...)} }

func addTool[Args any](s *Server, server *mcp.Server, tool *mcp.Tool, handle func(context.Context, Args) (answer, error)) {
	mcp.AddTool(server, tool, func(ctx context.Context, _ *mcp.CallToolRequest, args Args) (*mcp.CallToolResult, any, error) {
		ctx, cancel := context.WithCancel(ctx)
		defer cancel()
		defer context.AfterFunc(s.life, cancel)()
		blocks, err := handle(ctx, args)
		if err != nil {
			blocks = answer{explain(err)}
		}
		if ctx.Err() == nil { // otherwise nobody reads this answer
			blocks = append(blocks, s.takeNotices()...)
		}
		result := &mcp.CallToolResult{IsError: err != nil}
		for _, text := range blocks {
			result.Content = append(result.Content, &mcp.TextContent{Text: text})
		}
		return result, nil, nil
	})
}

// dropNulls takes a null argument for one that was left out, as the commands do. Some models send every argument.
func dropNulls(next mcp.MethodHandler) mcp.MethodHandler {
	return func(ctx context.Context, method string, request mcp.Request) (mcp.Result, error) {
		var arguments map[string]json.RawMessage
		if call, ok := request.GetParams().(*mcp.CallToolParamsRaw); ok && call != nil && json.Unmarshal(call.Arguments, &arguments) == nil {
			maps.DeleteFunc(arguments, func(_ string, value json.RawMessage) bool { return string(value) == "null" })
			call.Arguments, _ = json.Marshal(arguments) // it has just been decoded
		}
		return next(ctx, method, request)
	}
}

// explainSchemaErrors makes the SDK's refusal of arguments, which never reach a tool, read like our own.
func explainSchemaErrors(next mcp.MethodHandler) mcp.MethodHandler {
	return func(ctx context.Context, method string, request mcp.Request) (mcp.Result, error) {
		result, err := next(ctx, method, request)
		if call, ok := result.(*mcp.CallToolResult); ok && call != nil && call.GetError() != nil {
			call.Content = []mcp.Content{&mcp.TextContent{Text: explain(invalid("%v", call.GetError()))}}
		}
		return result, err
	}
}

func (s *Server) takeNotices() (blocks answer) {
	s.mu.Lock()
	defer s.mu.Unlock()
	for _, news := range s.notices {
		blocks = append(blocks, "notice: "+news)
	}
	s.notices = nil
	return blocks
}

// advice is what a model should do after each kind of failure.
var advice = map[events.Code]string{
	events.CodeInvalidCommand:    "Correct that, and call again.",
	events.CodeNotFound:          "Check the path or the id. Relative paths start at the home folder, and list_files shows what is there.",
	events.CodeBudgetExceeded:    "The budget for this sandbox is spent. Do not try again: tell the user, who can restart the server with a higher --budget.",
	events.CodeUserLimitExceeded: "The user's monthly limit is spent. Do not try again: tell the user, who can have it raised with `sandmeter limit`.",
	events.CodeOutcomeUnknown:    "It may or may not have happened. Look at the files or processes before you repeat it.",
	events.CodeSandboxChanged:    "The sandbox was replaced meanwhile. Call again.",
}

func explain(err error) string {
	failure, failed := errors.AsType[*client.Error](err)
	lost, unanswered := errors.AsType[*client.NoResultError](err)
	switch {
	case failed && failure.Retryable:
		return fmt.Sprintf("%v\nNothing ran. Wait a few seconds and call again; if it keeps failing, tell the user.", failure)
	case failed && advice[failure.Code] != "":
		return fmt.Sprintf("%v\n%s", failure, advice[failure.Code])
	case unanswered && lost.Sent:
		return fmt.Sprintf("%v\nCall status with that id before you repeat it. If that fails too, tell the user that the sandbox service is not answering.", lost)
	}
	return fmt.Sprintf("%v\nThis is a fault in the sandbox service, and not in your call. Tell the user.", err)
}

func invalid(format string, args ...any) error {
	return events.Errorf(events.CodeInvalidCommand, format, args...)
}

// number gives an optional argument, or its default, once it is in range.
func number(field string, given *int64, byDefault, least, most int64) (int64, error) {
	switch {
	case given == nil:
		return byDefault, nil
	case *given < least || *given > most:
		return 0, invalid("%s must be %d to %d, got %d", field, least, most, *given)
	}
	return *given, nil
}
