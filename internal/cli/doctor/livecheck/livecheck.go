// Package livecheck asks a real provider the questions that its published sources
// leave open, on a sandbox made for the purpose.
//
// Every create goes through a [Visit], so that [Visit.Close] can destroy all
// that was made, even where the reply was lost.
package livecheck

import (
	"context"
	"crypto/rand"
	"errors"
	"fmt"
	"strings"
	"time"

	"github.com/google/uuid"

	"github.com/sandmeter/sandmeter/internal/meter"
	"github.com/sandmeter/sandmeter/internal/providers"
	"github.com/sandmeter/sandmeter/internal/providers/e2b"
	"github.com/sandmeter/sandmeter/internal/providers/miosa"
	"github.com/sandmeter/sandmeter/internal/wait"
)

const (
	// ttl stops the bill of a sandbox whose visit was killed.
	ttl = 10 * time.Minute
	// questionLimit bounds one question, so that one that hangs leaves time for the rest.
	questionLimit = 2 * time.Minute
)

// Kind is what a finding amounts to.
type Kind int

// The kinds.
const (
	Observed Kind = iota
	// Unobserved: this visit could not tell.
	Unobserved
	// Worrying: it was observed, and the operator should act.
	Worrying
	// Failed: something that Sandmeter relies on did not work.
	Failed
)

// Finding is the answer to one question.
type Finding struct {
	Question, Answer string
	Kind             Kind
	// Remedy is set for what is Worrying.
	Remedy string
}

// Visit is one check of one provider. It is not safe for concurrent use.
type Visit struct {
	Provider providers.Provider
	// Spec bears a deployment name of its own, so that no consumer meters the sandbox.
	Spec providers.Spec
	// Sandbox is set by Open.
	Sandbox providers.Sandbox
	Rates   meter.Rates
	// Timeout bounds a create, and each wait for the provider to catch up.
	Timeout  time.Duration
	Findings []Finding

	// made tells of each sandbox whether it is known to be destroyed.
	made map[string]bool
	// unclear counts the creates that may have made a sandbox which is not in made.
	unclear int
}

// NewVisit makes no request.
func NewVisit(provider providers.Provider, rates meter.Rates, maxWait time.Duration) *Visit {
	name := "doctor-" + strings.ToLower(rand.Text()[:10])
	return &Visit{
		Provider: provider, Rates: rates, Timeout: maxWait, made: map[string]bool{},
		Spec: providers.Spec{Mark: providers.Mark{Deployment: name, UserID: name, Token: uuid.NewString()}, TTL: ttl},
	}
}

// Open makes the sandbox and waits until it takes commands.
func (v *Visit) Open(ctx context.Context) error {
	id, err := v.Create(ctx, v.CreateAsUsual)
	if err != nil {
		return err
	}
	ctx, cancel := context.WithTimeout(ctx, v.Timeout)
	defer cancel()
	v.Sandbox, err = v.Provider.WaitReady(ctx, id)
	return err
}

// AskAll puts the provider's questions, if there are any, and may destroy the sandbox.
func (v *Visit) AskAll(ctx context.Context) {
	switch client := v.Provider.(type) {
	case *miosa.Client:
		askMIOSA(ctx, client, v)
	case *e2b.Client:
		askE2B(ctx, client, v)
	}
}

// CreateAsUsual sends the request that a consumer would, for [Visit.Create].
func (v *Visit) CreateAsUsual(ctx context.Context) (id string, err error) {
	sandbox, err := v.Provider.Create(ctx, v.Spec)
	return sandbox.ID, err
}

// Create makes a request that may make a sandbox with the visit's mark. Once it
// is sent, its answer is awaited even if ctx ends: that is the surest way to learn the ID.
func (v *Visit) Create(ctx context.Context, send func(context.Context) (id string, err error)) (string, error) {
	if err := ctx.Err(); err != nil {
		return "", err
	}
	ctx, cancel := context.WithTimeout(context.WithoutCancel(ctx), v.Timeout)
	defer cancel()
	unclear := false
	id, err := providers.Retry(ctx, func(ctx context.Context) (string, error) {
		id, err := send(ctx)
		if e, ok := errors.AsType[*providers.Error](err); ok && !e.NoEffect {
			// Sent again, it could make a second sandbox.
			unclear, e.Permanent = true, e.Permanent || !errors.Is(err, providers.ErrBusy)
		}
		return id, err
	})
	if err == nil {
		v.made[id] = false
	} else if unclear {
		v.unclear++
	}
	return id, err
}

// Ask records the answer to a question, or why there is none.
func (v *Visit) Ask(ctx context.Context, question string, ask func(context.Context) (string, error)) {
	v.ask(ctx, question, Unobserved, ask)
}

// Rely is Ask for a step that has to work, and reports whether it did.
func (v *Visit) Rely(ctx context.Context, question string, step func(context.Context) (string, error)) bool {
	return v.ask(ctx, question, Failed, step)
}

// Worry is an answer that calls for action. A question returns it as its error.
type Worry struct{ Answer, Remedy string }

func (w Worry) Error() string { return w.Answer }

func (v *Visit) ask(ctx context.Context, question string, onError Kind, ask func(context.Context) (string, error)) bool {
	if ctx.Err() != nil {
		return false
	}
	asking, cancel := context.WithTimeout(ctx, questionLimit)
	defer cancel()
	answer, err := ask(asking)
	if ctx.Err() != nil {
		return false
	}
	f := Finding{Question: question, Answer: answer}
	if worry, ok := errors.AsType[Worry](err); ok {
		f.Kind, f.Answer, f.Remedy = Worrying, worry.Answer, worry.Remedy
	} else if err != nil {
		f.Kind, f.Answer = onError, err.Error()
	}
	v.Findings = append(v.Findings, f)
	return err == nil
}

// CannotTell records a question that no short visit can answer.
func (v *Visit) CannotTell(question, why string) {
	v.Findings = append(v.Findings, Finding{Question: question, Answer: why, Kind: Unobserved})
}

// Await asks until done says so, and reports whether that was within the visit's Timeout.
func (v *Visit) Await(ctx context.Context, done func() (bool, error)) (bool, error) {
	deadline, delays := time.Now().Add(min(v.Timeout, 20*time.Second)), wait.Poll.Backoff()
	for {
		if ok, err := done(); ok || err != nil || time.Now().After(deadline) {
			return ok, err
		}
		if !delays.Wait(ctx) {
			return false, ctx.Err()
		}
	}
}

// Refusal describes a provider's answer of no. Any other failure says nothing of the question, and is returned.
func Refusal(err error) (string, error) {
	e, ok := errors.AsType[*providers.Error](err)
	if !ok || e.Status/100 != 4 || errors.Is(err, providers.ErrRateLimited) || errors.Is(err, providers.ErrQuota) {
		return "", err
	}
	return strings.TrimSpace(fmt.Sprint("HTTP ", e.Status, " ", e.Code)), nil
}
