package mcpserver

import (
	"bytes"
	"cmp"
	"context"
	"errors"
	"fmt"
	"io/fs"
	"math"
	"strconv"
	"strings"
	"unicode/utf8"

	"github.com/sandmeter/sandmeter/client"
	"github.com/sandmeter/sandmeter/internal/events"
)

const (
	defaultReadBytes = 16 << 10
	entriesAtOnce    = 200
)

const readDescription = `Read a text file in the sandbox. You get its first 16 KiB and, if there is more, the offset to go on from. ` +
	`To search a large file or read it by lines, use exec with grep or sed.`

type readArgs struct {
	Path   string `json:"path" jsonschema:"The file. A relative path starts at the home folder."`
	Offset *int64 `json:"offset,omitempty" jsonschema:"The first byte to read. By default 0."`
	Length *int64 `json:"length,omitempty" jsonschema:"How many bytes to read, at most 524288. By default 16384."`
}

func (s *Server) readFile(ctx context.Context, args readArgs) (answer, error) {
	offset, offsetErr := number("offset", args.Offset, 0, 0, math.MaxInt64)
	length, lengthErr := number("length", args.Length, defaultReadBytes, 0, events.MaxFileChunk)
	if err := errors.Join(offsetErr, lengthErr); err != nil {
		return nil, err
	}
	var content []byte
	var size int64
	err := s.hold.use(ctx, func(session *client.Session) (err error) {
		content, size, err = session.ReadAt(ctx, args.Path, offset, length)
		return err
	})
	switch {
	case err != nil:
		return nil, err
	case len(content) == 0:
		return say("[Nothing was read at offset %d. The file has %d bytes.]", offset, size), nil
	case bytes.IndexByte(content, 0) >= 0:
		return say("[This is a binary file of %d bytes. Look at it with exec, using file, od or base64.]", size), nil
	}
	// A file under /proc has content but no size.
	more := offset+int64(len(content)) < size || (size == 0 && int64(len(content)) == length)
	if more {
		content = wholeCharacters(content)
	}
	reply := answer{strings.ToValidUTF8(string(content), "\ufffd")}
	if !utf8.Valid(content) {
		reply = append(reply, "[Bytes that are not UTF-8 are shown as \ufffd, so do not write this text back.]")
	}
	if end := offset + int64(len(content)); more {
		reply = append(reply, fmt.Sprintf("[That was bytes %d to %d of %d. Call read_file with offset %d for more.]", offset, end, size, end))
	}
	return reply, nil
}

// wholeCharacters drops a character that the end of a read has cut, unless it is all that there is.
func wholeCharacters(content []byte) []byte {
	for start := len(content) - 1; start > 0 && start >= len(content)-utf8.UTFMax; start-- {
		if utf8.RuneStart(content[start]) && !utf8.FullRune(content[start:]) {
			return content[:start]
		}
	}
	return content
}

const writeDescription = `Create a text file in the sandbox, or replace all of one. Missing parent folders are made. ` +
	`To change a few lines of a large file, use exec with sed or patch.`

type writeArgs struct {
	Path    string `json:"path" jsonschema:"The file. A relative path starts at the home folder."`
	Content string `json:"content" jsonschema:"The file's whole text."`
	Mode    string `json:"mode,omitempty" jsonschema:"Permissions in octal, such as 755 for a script. By default a file that exists keeps its own."`
}

func (s *Server) writeFile(ctx context.Context, args writeArgs) (answer, error) {
	mode, err := strconv.ParseUint(args.Mode, 8, 9)
	if args.Mode != "" && (err != nil || mode == 0) {
		return nil, invalid(`mode must be octal from "001" to "777", such as "755", got %.40q; set any other with exec and chmod`, args.Mode)
	}
	err = s.hold.use(ctx, func(session *client.Session) error {
		_, err := session.WriteFile(ctx, args.Path, strings.NewReader(args.Content), fs.FileMode(mode))
		return err
	})
	return say("Wrote %d bytes to %s.", len(args.Content), args.Path), err
}

const listDescription = `List one folder in the sandbox, hidden files too. A folder's name ends in / and a link's in @, and a file's size in bytes ` +
	`follows its name. You get 200 entries at a time. To search a whole tree, use exec with find.`

type listArgs struct {
	Path   string `json:"path,omitempty" jsonschema:"The folder. By default the home folder."`
	Offset *int64 `json:"offset,omitempty" jsonschema:"How many entries to skip. By default 0."`
}

func (s *Server) listFiles(ctx context.Context, args listArgs) (answer, error) {
	offset, err := number("offset", args.Offset, 0, 0, math.MaxInt32)
	if err != nil {
		return nil, err
	}
	var files []client.FileInfo
	err = s.hold.use(ctx, func(session *client.Session) (err error) {
		files, err = session.List(ctx, cmp.Or(args.Path, "."))
		return err
	})
	truncated := errors.Is(err, client.ErrListTruncated)
	if err != nil && !truncated {
		return nil, err
	}
	start := min(int(offset), len(files))
	end := min(start+entriesAtOnce, len(files))
	var b strings.Builder
	for _, file := range files[start:end] {
		fmt.Fprintln(&b, describeEntry(file))
	}
	switch {
	case truncated:
		fmt.Fprintf(&b, "[The folder has more than %d entries. Use exec with find or ls to narrow them down.]", len(files))
	case end < len(files):
		fmt.Fprintf(&b, "[That was entries %d to %d of %d. Call list_files with offset %d for more.]", start, end, len(files), end)
	case start == end:
		fmt.Fprintf(&b, "[The folder has %d entries.]", len(files))
	}
	return answer{b.String()}, nil
}

func describeEntry(file client.FileInfo) string {
	name := file.Name
	if quoted := strconv.Quote(name); quoted != `"`+name+`"` {
		name = quoted
	}
	switch file.Type {
	case client.TypeDirectory:
		return name + "/"
	case client.TypeSymlink:
		return name + "@"
	case client.TypeFile:
		return fmt.Sprintf("%s\t%d", name, file.Size)
	default:
		return name
	}
}
