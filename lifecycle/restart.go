package lifecycle

import (
	"cmp"
	"fmt"
	"math/rand/v2"
	"time"
)

// Policy is the restart rule. Waits double from Initial to Max, each shortened
// at random by up to a fifth so that services that failed together do not return
// together. After Limit consecutive restarts the service gives up. A generation
// that stays up for Stable resets both the wait and the count.
//
// Requested restarts never count, nor do failures that wrap [ErrUnavailable] or
// happen while a service that this one is [After] is down.
//
// A zero field means its default.
type Policy struct {
	Initial time.Duration // default 100 ms
	Max     time.Duration // default 30 s
	Limit   int           // default 10; negative means no limit
	Stable  time.Duration // default 30 s; negative means that coming up is enough
}

// stableAfter is the default of [Policy.Stable].
const stableAfter = 30 * time.Second

func (p Policy) validate() error {
	if p.Initial < 0 || p.Max < 0 || p.Max != 0 && p.Max < p.Initial {
		return fmt.Errorf("the restart policy needs 0 <= Initial <= Max, not %v and %v", p.Initial, p.Max)
	}
	return nil
}

// Delay returns the wait that follows the nth consecutive failure, from 1.
func (p Policy) Delay(n int) time.Duration {
	wait := cmp.Or(p.Initial, 100*time.Millisecond)
	most := cmp.Or(p.Max, max(wait, 30*time.Second))
	for ; n > 1 && wait < most; n-- {
		wait += min(wait, most-wait)
	}
	wait = min(wait, most)
	return wait - rand.N(wait/5+1)
}

// allows reports whether a service may restart after n counted failures.
func (p Policy) allows(n int) bool { return p.Limit < 0 || n <= cmp.Or(p.Limit, 10) }
