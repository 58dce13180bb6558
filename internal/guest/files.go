package guest

import (
	"context"
	"encoding/json"
	"fmt"
	"strconv"
	"strings"
	"time"

	"github.com/sandmeter/sandmeter/internal/events"
	"github.com/sandmeter/sandmeter/internal/guest/wire"
)

const (
	maxListed = 10000
	// maxListJSON leaves a quarter of a 1 MiB message for the rest of the result.
	maxListJSON = 768 << 10
	// maxEntryBytes is one entry as the guest sends it: three numbers and a name.
	maxEntryBytes = 320
	// lastJSONSecond ends the year 9999, after which a time has no JSON form.
	lastJSONSecond = 253402300799
)

// ReadFile gives up to length bytes, at most events.MaxFileChunk, and the whole
// file's size. The content is never nil; past the end it is empty.
func (b Box) ReadFile(ctx context.Context, path string, offset, length int64) (content []byte, size int64, err error) {
	length = min(max(length, 0), events.MaxFileChunk)
	c := b.newCall(wire.OpRead, false)
	c.args.setInt("OFFSET", offset)
	c.args.setInt("LENGTH", length)
	content, size, err = b.runRead(ctx, c, path, int(length))
	if len(content) > 0 {
		size = max(size, offset+int64(len(content)))
	}
	return content, size, err
}

// ListFiles gives a folder's entries in order of name, as many as fit a result.
func (b Box) ListFiles(ctx context.Context, path string) (files []events.FileInfo, truncated bool, err error) {
	c := b.newCall(wire.OpList, false)
	c.args.setInt("LENGTH", maxListed)
	listing, more, err := b.runRead(ctx, c, path, maxListed*maxEntryBytes)
	if err != nil {
		return nil, false, err
	}
	if len(listing) == 0 {
		return nil, false, refusal("needs_stat", path)
	}
	files, room := []events.FileInfo{}, maxListJSON
	for entry := range strings.FieldsFuncSeq(string(listing), func(r rune) bool { return r == 0 }) {
		file, err := parseEntry(entry)
		if err != nil {
			return nil, false, err
		}
		if file.Name == "" { // the folder itself
			continue
		}
		encoded, err := json.Marshal(file)
		if err != nil {
			return nil, false, err
		}
		if room -= len(encoded) + 1; room < 0 {
			return files, true, nil
		}
		files = append(files, file)
	}
	return files, more != 0, nil
}

// runRead gives the call's data, of at most limit bytes, and its number.
func (b Box) runRead(ctx context.Context, c *call, path string, limit int) ([]byte, int64, error) {
	data := []byte{}
	c.args.set("PATH", path)
	c.data = func(_ wire.Kind, part []byte) error {
		if len(data)+len(part) > limit {
			return wire.ErrDamaged
		}
		data = append(data, part...)
		return nil
	}
	a, err := b.run(ctx, c)
	if err != nil {
		return nil, 0, unread(err)
	}
	number, err := a.number(path)
	if err != nil {
		return nil, 0, err
	}
	return data, number, nil
}

// number reads the answer to a call on a path.
func (a answer) number(path string) (int64, error) {
	if a.kind != wire.Done || len(a.fields) != 1 {
		return 0, a.failure(fmt.Sprintf("%.200q", path))
	}
	number, err := strconv.ParseUint(a.fields[0], 10, 63)
	if err != nil {
		return 0, wire.ErrDamaged
	}
	return int64(number), nil
}

// parseEntry reads stat's "%f %s %Y ./%n".
func parseEntry(entry string) (events.FileInfo, error) {
	numbers, name, found := strings.Cut(entry, " ./")
	var mode, size, modified int64
	if _, err := fmt.Sscanf(numbers, "%x %d %d", &mode, &size, &modified); err != nil || !found {
		return events.FileInfo{}, wire.ErrDamaged
	}
	file := events.FileInfo{Name: name, Type: events.TypeOther, Size: size, ModifiedAt: time.Unix(min(max(modified, 0), lastJSONSecond), 0).UTC()}
	switch mode & 0o170000 {
	case 0o100000:
		file.Type = events.TypeFile
	case 0o040000:
		file.Type = events.TypeDirectory
	case 0o120000:
		file.Type = events.TypeSymlink
	}
	return file, nil
}
