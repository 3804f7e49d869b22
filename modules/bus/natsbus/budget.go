package natsbus

import (
	"context"
	"sync/atomic"

	"golang.org/x/sync/semaphore"
)

// poolBytes is the size of each of a budget's pools.
const poolBytes = 16 << 20

// budget bounds the bytes that all the pulls on a connection can bring at once. A server
// cuts a connection for which more than its max_pending is waiting, which is 64 MiB by
// default, and one stored message can answer the pulls of every subscription together.
//
// An ordinary pull may wait for seconds, so it gets only a share of the first pool, however
// small. When the server says that the next message is larger than that, the puller queues
// for a grant from the second pool, and uses it for a pull that ends quickly. A third pool is
// for the reads of single messages.
type budget struct {
	pullers atomic.Int64
	shared  atomic.Int64        // what ordinary pulls have taken from the first pool
	grants  *semaphore.Weighted // the second pool
	reads   *semaphore.Weighted // the third
}

func newBudget() *budget {
	return &budget{grants: semaphore.NewWeighted(poolBytes), reads: semaphore.NewWeighted(poolBytes)}
}

// awaitRead waits until the third pool has room for the largest answer to a read, which holds
// its message in base64. done gives the room back.
func (b *budget) awaitRead(ctx context.Context, maxPayload int64) (done func(), err error) {
	taken := min(max(maxPayload, 1<<20)*4/3, poolBytes)
	return func() { b.reads.Release(taken) }, b.reads.Acquire(ctx, taken)
}

// takeShare takes up to want bytes from the first pool. It does not wait, and may give none.
func (b *budget) takeShare(want int64) int64 {
	want = min(want, poolBytes/(2*max(b.pullers.Load(), 1))) // a busy puller has two pulls open
	for {
		used := b.shared.Load()
		taken := min(want, poolBytes-used)
		if b.shared.CompareAndSwap(used, used+taken) {
			return taken
		}
	}
}

// awaitGrant waits its turn for want bytes from the second pool, and returns how many it
// took. A message that is larger than the whole pool takes all of it, and so comes alone.
func (b *budget) awaitGrant(ctx context.Context, want int64) (int64, error) {
	taken := min(want, poolBytes)
	return taken, b.grants.Acquire(ctx, taken)
}

// allowance is what one puller has taken from each pool, for messages that are yet to come.
type allowance struct{ shared, granted int64 }

func (a allowance) total() int64 { return a.shared + a.granted }

// giveBack returns up to n bytes of an allowance to the pools.
func (b *budget) giveBack(a *allowance, n int64) {
	granted := min(n, a.granted)
	if granted > 0 {
		a.granted -= granted
		b.grants.Release(granted)
	}
	shared := min(n-granted, a.shared)
	a.shared -= shared
	b.shared.Add(-shared)
}
