// Package outbound is what the gRPC and HTTP clients share: the rule for retries, the following
// of a name's addresses, TLS from files, and metrics.
package outbound

import (
	"context"
	"math/rand/v2"
	"sync/atomic"
	"time"
)

const (
	// A retry costs as much as ten successful calls earn, so retries add at most a tenth to the
	// load. A client starts with the cost of ten, and cannot save up more.
	retryCost = 10
	maxSaved  = 10 * retryCost

	firstWait = 50 * time.Millisecond
	// maxWait is the longest that a call waits for a retry, even if the peer asks for more.
	maxWait = 2 * time.Second
)

// Budget keeps one client's retries from adding to a peer's trouble. The zero value is ready to use.
type Budget struct{ spent atomic.Int64 }

// Succeeded notes a call that the peer answered.
func (b *Budget) Succeeded() {
	for {
		spent := b.spent.Load()
		if spent == 0 || b.spent.CompareAndSwap(spent, spent-1) {
			return
		}
	}
}

// AwaitRetry waits before the given retry, counted from 1, for at least as long as the peer
// asked. It reports false at once if the budget or the time of ctx does not allow one.
func (b *Budget) AwaitRetry(ctx context.Context, retry int, asked time.Duration) bool {
	backoff := firstWait << min(retry-1, 5)
	wait := max(backoff/2+rand.N(backoff/2), asked)
	deadline, limited := ctx.Deadline()
	if ctx.Err() != nil || wait > maxWait || limited && time.Until(deadline) <= wait {
		return false
	}
	if b.spent.Add(retryCost) > maxSaved {
		b.spent.Add(-retryCost)
		return false
	}
	select {
	case <-time.After(wait):
		return true
	case <-ctx.Done():
		return false
	}
}

// WithDefaultDeadline gives ctx a deadline if it has none, unless limit is zero.
func WithDefaultDeadline(ctx context.Context, limit time.Duration) (context.Context, context.CancelFunc) {
	if _, has := ctx.Deadline(); has || limit == 0 {
		return ctx, func() {}
	}
	return context.WithTimeout(ctx, limit)
}
