package overload

import (
	"context"
	"errors"
	"sync"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"
)

const maxSize = 4 << 20

// upload reads a body of the given size in pieces, and stalls before its last byte until told.
func upload(ctx context.Context, l *Limiter, size, announced int64, goOn <-chan struct{}) error {
	var c Call
	if err := c.Admit(ctx, l.Route("upload")); err != nil {
		return err
	}
	defer c.End()
	for read := int64(0); read < size; {
		read = min(read+SmallRequest, size)
		if err := c.Reserve(Request{Read: read, Size: announced, MaxSize: maxSize, Timeout: time.Minute}); err != nil {
			return err
		}
		time.Sleep(ms)
	}
	if goOn != nil {
		<-goOn
	}
	return nil
}

func TestLargeRequestsWaitForMemoryWhileSmallerOnesPassAndAllFinish(t *testing.T) {
	for _, announced := range []int64{maxSize, -1} {
		synctest.Test(t, func(t *testing.T) {
			l, goOn := newLimiter(t, DefaultConfig(), Options{}), make(chan struct{})
			var uploads sync.WaitGroup
			for range 150 {
				uploads.Go(func() {
					if err := upload(t.Context(), l, maxSize, announced, goOn); err != nil {
						t.Error(err)
					}
				})
			}
			time.Sleep(second)
			if held, waiting := l.memory.held.Load(), l.memory.waiting.Load(); held > 32<<20 || waiting < 140 {
				t.Errorf("%d bytes are held, and %d requests wait", held, waiting)
			}
			for _, size := range []int64{100, 512 << 10} {
				if err := upload(t.Context(), l, size, size, nil); err != nil {
					t.Errorf("%d bytes: %v", size, err)
				}
			}
			close(goOn)
			uploads.Wait()
			if held := l.memory.held.Load(); held != 0 {
				t.Errorf("%d bytes are held at the end", held)
			}
		})
	}
}

func TestTheWaitForMemoryIsBoundedInTimeAndInNumber(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		l, goOn := newLimiter(t, DefaultConfig(), Options{}), make(chan struct{})
		defer close(goOn)
		var refused atomic.Int64
		for range 600 {
			go func() {
				if errors.Is(upload(t.Context(), l, maxSize, maxSize, goOn), ErrOverloaded) {
					refused.Add(1)
				}
			}()
		}
		time.Sleep(second)
		// The budget holds 8 of them. How many get all they need depends on the order of their reads.
		atOnce := refused.Load()
		if waiting := l.memory.waiting.Load(); waiting != 512 || atOnce < 600-512-8 || atOnce > 600-512-3 {
			t.Errorf("%d wait, and %d were refused at once", waiting, refused.Load())
		}
		time.Sleep(2 * time.Minute)
		if refused.Load() != atOnce+512 || l.shed[reasonMemory].total.Load() != refused.Load() {
			t.Errorf("%d were refused in the end, and %d counted", refused.Load(), l.shed[reasonMemory].total.Load())
		}
	})
}

func TestARequestAboveTheBudgetIsServedAndAnExemptOneHoldsNothing(t *testing.T) {
	l := newLimiter(t, Config{RequestMemory: 1}, Options{})
	whole := Request{Read: maxSize, Size: maxSize, MaxSize: maxSize, Timeout: time.Minute}
	var c Call
	if err := errors.Join(c.Admit(t.Context(), l.Route("r")), c.Reserve(whole)); err != nil || l.memory.held.Load() != maxSize-SmallRequest {
		t.Fatalf("%v, with %d bytes held", err, l.memory.held.Load())
	}
	c.Exempt()
	if err := c.Reserve(whole); err != nil || l.memory.held.Load() != 0 {
		t.Errorf("%v, with %d bytes held", err, l.memory.held.Load())
	}
}
