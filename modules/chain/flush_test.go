package chain_test

import (
	"context"
	"errors"
	"testing"
	"testing/synctest"
	"time"

	"github.com/keelson/keelson/lifecycle"
	"github.com/keelson/keelson/modules/chain"
	"github.com/keelson/keelson/modules/chain/debounce"
)

// flush emits the payloads and flushes them, as a source that outlasts a request to stop.
func (s script) flush(payloads ...int) <-chan error {
	result := make(chan error, 1)
	s <- func(ctx context.Context, f *feed) (err error) {
		ctx = lifecycle.StopContext(ctx)
		for _, payload := range payloads {
			err = errors.Join(err, f.Emit(ctx, payload))
		}
		result <- errors.Join(err, f.Flush(ctx))
		return nil
	}
	return result
}

func TestFlushReturnsWhenEarlierEventsHaveLeftTheChain(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		holder, err := debounce.New(debounce.Config{Quiet: time.Hour}, func(int) int { return 0 })
		must(t, err)
		slow := relay("slow", 0, func(e event, l *link) {
			time.Sleep(time.Second)
			l.Next(e)
		})
		source, tail := make(script), &tape{}
		c := start(t, chain.Config{}, source, holder, slow, tail.plugin("tail"))
		must(t, <-source.flush(1, 2, 3))
		tail.expect(t, "1 2-debounce 3 flush")
		stop(t, c)
	})
}

func TestFlushSendsNothingThroughPluginsThatHoldNothing(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		source, tail := make(script), &tape{}
		c := start(t, chain.Config{}, source, tail.plugin("tail"))
		must(t, <-source.flush(1))
		tail.expect(t, "1")
		stop(t, c)
	})
}

func TestFlushReportsAPluginThatFailed(t *testing.T) {
	panics := func(e event, l *link) {
		if e.Payload == 1 {
			panic("no room")
		}
		l.Next(e)
	}
	for _, p := range []plugin{{Name: "store", Handle: panics}, relay("store", 0, panics)} {
		synctest.Test(t, func(t *testing.T) {
			source := make(script)
			c := start(t, chain.Config{}, source, p)
			expectError(t, <-source.flush(1), "plugin store", "no room")
			time.Sleep(time.Minute)
			must(t, <-source.flush(2))
			stop(t, c)
		})
	}
}

func TestAFlushThatIsHeldBackDoesNotHoldUpAStop(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		source := make(script)
		c := start(t, chain.Config{}, source, deaf("deaf"))
		flushed := source.flush(1)
		synctest.Wait()
		stop(t, c)
		if err := <-flushed; !errors.Is(err, lifecycle.ErrUnavailable) {
			t.Errorf("Flush gave %v", err)
		}
	})
}
