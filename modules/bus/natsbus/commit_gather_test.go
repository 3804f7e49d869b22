package natsbus

import (
	"testing"
	"testing/synctest"
	"time"
)

func TestABatchWaitsOnlyWhilePublishesKeepComing(t *testing.T) {
	t.Parallel()
	const every = 70 * time.Microsecond
	for name, c := range map[string]struct {
		queued       int
		firstAfter   time.Duration
		coming, want int
		gathered     int
		lasts        time.Duration
	}{
		"the callers come back":       {1, 0, 63, 64, 64, 63 * every},
		"some do not":                 {1, 0, 20, 64, 21, 2 * quietTime},
		"they never stop":             {1, 0, 500, 1000, 1 + int(maxGather/every), maxGather},
		"a burst follows a short gap": {0, 15 * time.Millisecond, 64, 64, 64, 15*time.Millisecond + 64*every},
		"none comes":                  {0, 0, 0, 64, 0, maxIdle},
	} {
		t.Run(name, func(t *testing.T) {
			synctest.Test(t, func(t *testing.T) {
				commits := &committer{enough: make(chan struct{}, 1), flushing: true, want: c.want}
				commits.enough <- struct{}{} // as an earlier batch may leave it
				commits.queue = make([]*waiter, c.queued)
				go func() {
					time.Sleep(c.firstAfter)
					for range c.coming {
						time.Sleep(every)
						commits.enqueue(&waiter{})
					}
				}()
				start := time.Now()
				commits.gather(time.NewTimer(time.Hour))
				commits.mu.Lock()
				gathered := len(commits.queue)
				commits.mu.Unlock()
				if lasted := time.Since(start); gathered != c.gathered || lasted != c.lasts {
					t.Errorf("gathered %d in %v, want %d in %v", gathered, lasted, c.gathered, c.lasts)
				}
				time.Sleep(time.Second)
			})
		})
	}
}
