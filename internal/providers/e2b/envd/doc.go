// Package envd holds the messages of the agent inside an E2B sandbox.
//
// Generating them again needs protoc, and protoc-gen-go at the version of
// google.golang.org/protobuf in go.mod.
package envd

//go:generate protoc -I ../.. --go_out=../.. --go_opt=paths=source_relative e2b/envd/process.proto
