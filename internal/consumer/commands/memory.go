package commands

import (
	"sync"

	"github.com/sandmeter/sandmeter/internal/events"
)

// What the commands in hand may take of a consumer's memory, by our own estimate of each.
// With two providers these come to 736 MiB. Checkpoints and restores add 240, which leaves 48 of 1 GiB for all else.
const (
	// workMemory and urgentMemory hold the commands themselves. One that does not fit waits in the queue.
	workMemory   = 448 << 20
	urgentMemory = 64 << 20
	// readMemory holds what is read from one provider's sandboxes, until its result is stored.
	readMemory = 48 << 20
	// excerptMemory holds the heads and tails of output.
	excerptMemory = 96 << 20
	// chunkMemory holds output on its way to NATS.
	chunkMemory = 32 << 20
)

// The estimates.
const (
	// commandWeight is a handler's stacks and its connection to the provider.
	commandWeight = 40 << 10
	// bodyCopies counts the forms that a command takes at once: as sent, decoded, quoted for the shell, and in a request.
	bodyCopies = 8
	// resultCopies counts a result's: its fields, its JSON, its journal entry, and that entry's JSON.
	resultCopies = 4
	// chunkWeight is the buffers behind a piece of output of more than smallChunk bytes.
	chunkWeight = 512 << 10
	smallChunk  = 3 << 10
	// excerptsWeight is the head and tail of both streams at their largest.
	excerptsWeight = 2 * events.MaxInlineOutput
)

// byProvider keeps a share for each provider, so that one provider's outage holds up no read from another.
type byProvider struct {
	mu     sync.Mutex
	shares map[string]*share
}

func (p *byProvider) of(provider string) *share {
	p.mu.Lock()
	defer p.mu.Unlock()
	if p.shares[provider] == nil {
		p.shares[provider] = newShare(readMemory)
	}
	return p.shares[provider]
}

func (p *byProvider) inUse() (total int64) {
	p.mu.Lock()
	defer p.mu.Unlock()
	for _, s := range p.shares {
		total += s.inUse()
	}
	return total
}
