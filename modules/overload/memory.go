package overload

import (
	"context"
	"math"
	"sync"
	"sync/atomic"
	"time"

	"golang.org/x/sync/semaphore"
)

// SmallRequest is how many bytes of each request are outside the memory budget. Its
// connection and its goroutine cost about as much, and those have bounds of their own.
const SmallRequest = 64 << 10

// StreamWindow is the flow-control window for a server to give each HTTP/2 stream. A request
// that waits for memory can have so many bytes unread, so the window must not grow.
const StreamWindow = 256 << 10

// memory is the budget for the bytes of large requests.
//
// Half of it is handed out as bytes arrive, so that a client must send bytes to occupy it.
// Requests could all stop there, each with a part of its body. So once that half is gone, a
// request waits until it can have all that it still needs, from the other half.
type memory struct {
	pools   atomic.Pointer[pools] // replaced when the budget changes
	held    atomic.Int64
	waiting atomic.Int64
	outside atomic.Int64 // the bytes that those which wait have already
}

type pools struct {
	budget   int64
	arriving *semaphore.Weighted
	// Requests that need little more have a pool to themselves, and do not wait behind the largest.
	little, much *semaphore.Weighted
}

func (m *memory) poolsFor(budget int64) *pools {
	for {
		old := m.pools.Load()
		if old != nil && old.budget == budget {
			return old
		}
		m.pools.CompareAndSwap(old, &pools{
			budget:   budget,
			arriving: semaphore.NewWeighted(budget / 2),
			little:   semaphore.NewWeighted(budget / 8),
			much:     semaphore.NewWeighted(budget / 8 * 3),
		})
	}
}

// Request describes a request whose bytes are arriving, for [Call.Reserve].
type Request struct {
	Read    int64         // the bytes in memory, with those that are about to be
	Size    int64         // all its bytes, or negative if that is not known
	MaxSize int64         // the server's limit on a request
	Timeout time.Duration // the longest wait for memory
	// Unpacked says that all of it is in memory already, as when its size is known only
	// after it has been decompressed. Fewer such requests may wait.
	Unpacked bool
}

// Reserve takes memory for a request that has more than [SmallRequest] bytes, and waits if
// there is none. A server calls it before it reads on, and the call holds the memory until
// End or Release. The error is [ErrOverloaded] if the wait was too long or too many are
// waiting, or that of the call's context. Calls of Reserve must not overlap.
func (c *Call) Reserve(r Request) error {
	if r.Read <= SmallRequest || c.ctx == nil {
		return nil
	}
	l := c.limiter
	budget := int64(l.config.Current().RequestMemory)
	have, closed := c.held.size()
	if r.Size < 0 || r.Size > r.MaxSize {
		r.Size = r.MaxSize
	}
	more, rest := min(r.Read, r.Size)-SmallRequest-have, r.Size-SmallRequest-have
	if budget == 0 || closed || more <= 0 {
		return nil
	}
	// Any one request must fit, or it would wait for ever.
	p := l.memory.poolsFor(max(budget, 4*min(r.MaxSize, math.MaxInt64/4)))
	if p.arriving.TryAcquire(more) {
		c.held.add(&l.memory, p.arriving, more)
		return nil
	}
	pool := p.much
	if rest <= p.budget/32 {
		pool = p.little
	}
	if !pool.TryAcquire(rest) {
		if err := l.awaitMemory(c.ctx, pool, rest, p.budget, r); err != nil {
			c.refused.Store(true)
			return err
		}
	}
	c.held.add(&l.memory, pool, rest)
	return nil
}

// awaitMemory bounds the requests that wait, since each holds its first bytes meanwhile.
func (l *Limiter) awaitMemory(ctx context.Context, pool *semaphore.Weighted, n, budget int64, r Request) error {
	has := int64(SmallRequest)
	if r.Unpacked {
		has = r.Size
	}
	defer l.memory.outside.Add(-has)
	if l.memory.outside.Add(has) > budget {
		return l.refuse(reasonMemory)
	}
	l.memory.waiting.Add(1)
	defer l.memory.waiting.Add(-1)
	limited, cancel := context.WithTimeout(ctx, r.Timeout)
	defer cancel()
	if pool.Acquire(limited, n) == nil {
		return nil
	}
	if err := ctx.Err(); err != nil {
		return err
	}
	return l.refuse(reasonMemory)
}

// Release gives back the memory that the call has reserved. A stream calls it after each message.
func (c *Call) Release() { c.held.release() }

// reservation is the memory that one call holds. A body may be read in the background, even
// while the call ends.
type reservation struct {
	closed atomic.Bool // whatever is added from now on is given back at once
	used   atomic.Bool // it spares small requests the lock

	mu     sync.Mutex // guards the rest
	memory *memory
	parts  map[*semaphore.Weighted]int64
	total  int64
}

func (r *reservation) size() (total int64, closed bool) {
	r.mu.Lock()
	defer r.mu.Unlock()
	return r.total, r.closed.Load()
}

func (r *reservation) add(m *memory, pool *semaphore.Weighted, n int64) {
	m.held.Add(n)
	r.mu.Lock()
	if r.parts == nil {
		r.memory, r.parts = m, map[*semaphore.Weighted]int64{}
	}
	r.parts[pool] += n
	r.total += n
	r.used.Store(true)
	r.mu.Unlock()
	if r.closed.Load() {
		r.release()
	}
}

func (r *reservation) release() {
	if !r.used.Load() {
		return
	}
	r.mu.Lock()
	defer r.mu.Unlock()
	for pool, n := range r.parts {
		pool.Release(n)
	}
	r.memory.held.Add(-r.total)
	r.total = 0
	clear(r.parts)
}

func (r *reservation) close() {
	r.closed.Store(true)
	r.release()
}
