package natsclient

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"regexp"
	"slices"
	"strconv"
	"strings"
	"sync"

	"github.com/nats-io/nats.go"
	"go.uber.org/zap"

	"github.com/keelson/keelson/probes"
)

// Refusal is a publish or a subscription that the server refused. The server says so on
// the connection and not in an answer, so the call itself returns nil or runs out of time.
//
// It wraps [nats.ErrPermissionViolation] or [nats.ErrMaxSubscriptionsExceeded], and never
// lifecycle.ErrUnavailable: the broker is there, and waiting does not help.
type Refusal struct {
	// Subscription is true for a subscription, and false for a publish.
	Subscription bool
	// Subject is what was refused. It is empty at max_subscriptions, where the server
	// does not say which subscription was one too many.
	Subject string

	cause   error
	domain  string // nats.domain
	inbox   bool   // the subject is one of the connection's inboxes
	replies bool   // it is the one inbox on which every request is answered
}

func (r *Refusal) Error() string {
	switch {
	case errors.Is(r.cause, nats.ErrMaxSubscriptionsExceeded):
		return "the broker refused a subscription, because the connection has reached its max_subscriptions"
	case r.inbox:
		return fmt.Sprintf("the broker gives this user no permission to subscribe to the inbox %s (grant it, or set --nats.inbox-prefix)", r.Subject)
	case r.Subscription:
		return "the broker gives this user no permission to subscribe to " + r.Subject
	default:
		return "the broker gives this user no permission to publish to " + r.Subject
	}
}

func (r *Refusal) Unwrap() error { return r.cause }

// Needs lists the subjects that a piece of work uses. They may contain wildcards. Write
// those of the JetStream API as "$JS.API.…", whatever nats.domain is.
type Needs struct {
	Publish   []string
	Subscribe []string
	// Inbox is for work that subscribes to an inbox of its own, as a pull or a watch
	// does. A plain request does not: all requests share one inbox.
	Inbox bool
}

// Affects reports whether the refusal may be of something that the work needs. A refusal
// of the inbox that all requests share affects all work.
func (r *Refusal) Affects(needs Needs) bool {
	matches := func(pattern string) bool {
		return subjectMatches(withoutDomain(pattern, r.domain), withoutDomain(r.Subject, r.domain))
	}
	switch {
	case r.replies:
		return true
	case !r.Subscription:
		return slices.ContainsFunc(needs.Publish, matches)
	case r.Subject == "":
		return needs.Inbox || len(needs.Subscribe) > 0
	default:
		return needs.Inbox && r.inbox || slices.ContainsFunc(needs.Subscribe, matches)
	}
}

// OnRefusal calls f with each refusal on this connection until remove is called. Calls
// come one at a time, on the goroutine that also reports reconnects, so f must not block
// or call OnRefusal.
// If the inbox that all requests share is already refused, f is first called with that.
//
// After a reconnect nats.go sends every subscription again, so its refusal comes again.
func (c *Conn) OnRefusal(f func(*Refusal)) (remove func()) {
	r := &c.refusals
	r.delivering.Lock()
	defer r.delivering.Unlock()
	r.mu.Lock()
	if r.listeners == nil {
		r.listeners = map[*func(*Refusal)]struct{}{}
	}
	r.listeners[&f] = struct{}{}
	replies := r.replies
	r.mu.Unlock()
	if replies != nil {
		r.call(f, replies)
	}
	return func() {
		r.mu.Lock()
		defer r.mu.Unlock()
		delete(r.listeners, &f)
	}
}

// WhilePermitted calls f with a context that ends as soon as the server refuses something
// that f needs. If f then fails, the error is that [*Refusal].
func (c *Conn) WhilePermitted(ctx context.Context, needs Needs, f func(context.Context) error) error {
	permitted, cancel := context.WithCancelCause(ctx)
	defer cancel(nil)
	remove := c.OnRefusal(func(r *Refusal) {
		if r.Affects(needs) {
			cancel(r)
		}
	})
	defer remove()
	err := f(permitted)
	if err == nil {
		return nil
	}
	if refusal, ok := errors.AsType[*Refusal](context.Cause(permitted)); ok {
		return refusal
	}
	// The subscription that was one too many may have been the inbox that requests share.
	if limit := c.refusals.reachedLimit(); limit != nil && errors.Is(err, context.DeadlineExceeded) {
		return fmt.Errorf("no answer came: %w", limit)
	}
	return err
}

// refusals passes a connection's refusals on to its users.
type refusals struct {
	log        *zap.Logger
	delivering sync.Mutex // keeps the calls of listeners from overlapping

	mu        sync.Mutex // guards the rest
	listeners map[*func(*Refusal)]struct{}
	replies   *Refusal // of the inbox that requests share, which lasts until a reconnect
	limit     *Refusal // at max_subscriptions, since the last reconnect
}

func (r *refusals) report(refusal *Refusal) {
	r.delivering.Lock()
	defer r.delivering.Unlock()
	r.mu.Lock()
	if refusal.replies {
		r.replies = refusal
	} else if refusal.Subject == "" {
		r.limit = refusal
	}
	listeners := slices.Collect(maps.Keys(r.listeners))
	r.mu.Unlock()
	for _, f := range listeners {
		r.call(*f, refusal)
	}
}

// call keeps a listener's panic from ending the program.
func (r *refusals) call(f func(*Refusal), refusal *Refusal) {
	probes.Guard(func() error { f(refusal); return nil }, func(err error) {
		if err != nil {
			r.log.Error("a function given to OnRefusal failed", zap.Error(err))
		}
	})
}

// forget is for a lost broker: the next server judges each subscription afresh.
func (r *refusals) forget() {
	r.mu.Lock()
	defer r.mu.Unlock()
	r.replies, r.limit = nil, nil
}

func (r *refusals) reachedLimit() *Refusal {
	r.mu.Lock()
	defer r.mu.Unlock()
	return r.limit
}

// violation reads the server's words, since nats.go gives the subject only as text.
var violation = regexp.MustCompile(`Violation for (Publish|Subscription) (?:to|with Reply of) ("(?:[^"\\]|\\.)*")`)

// asRefusal returns nil if err is some other problem of the connection.
func (c *Conn) asRefusal(err error) *Refusal {
	if errors.Is(err, nats.ErrMaxSubscriptionsExceeded) {
		return &Refusal{Subscription: true, cause: err}
	}
	match := violation.FindStringSubmatch(err.Error())
	if match == nil || !errors.Is(err, nats.ErrPermissionViolation) {
		return nil
	}
	subject, quoteErr := strconv.Unquote(match[2])
	if quoteErr != nil {
		return nil
	}
	r := &Refusal{Subscription: match[1] == "Subscription", Subject: subject, cause: err, domain: c.JetStream.Options().Domain}
	if r.Subscription {
		prefix := nats.InboxPrefix
		if c.NATS.Opts.InboxPrefix != "" {
			prefix = c.NATS.Opts.InboxPrefix + "."
		}
		r.inbox = strings.HasPrefix(subject, prefix)
		r.replies = r.inbox && subjectMatches(subject, c.NATS.NewRespInbox())
	}
	return r
}

// withoutDomain gives a subject of the JetStream API as it is inside its domain. A server
// names the one form or the other, depending on whether it is in that domain itself.
func withoutDomain(subject, domain string) string {
	rest, found := strings.CutPrefix(subject, "$JS."+domain+".API.")
	switch {
	case !found:
		return subject
	case strings.HasPrefix(rest, "$KV."), strings.HasPrefix(rest, "$OBJ."):
		return rest
	default:
		return "$JS.API." + rest
	}
}

func subjectMatches(pattern, subject string) bool {
	for {
		want, patternRest, patternGoesOn := strings.Cut(pattern, ".")
		token, subjectRest, subjectGoesOn := strings.Cut(subject, ".")
		switch {
		case want == ">":
			return true
		case want != "*" && want != token, patternGoesOn != subjectGoesOn:
			return false
		case !patternGoesOn:
			return true
		}
		pattern, subject = patternRest, subjectRest
	}
}
