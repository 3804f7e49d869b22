package overload

import (
	"context"
	"math/rand/v2"
	"slices"
	"sync"
	"testing"
	"time"

	"github.com/keelson/keelson/kernel/config"
)

const ms = time.Millisecond

// simulation offers load to a limiter, inside a synctest bubble.
type simulation struct {
	*Limiter
	start   time.Time
	timeout time.Duration // of each call, if it is not zero
	cpu     cpu           // if it is not nil, calls need it
	early   bool          // whether the server can refuse early
	refusal time.Duration // the CPU that a refusal takes
	running sync.WaitGroup

	mu       sync.Mutex // guards the rest
	random   *rand.Rand
	outcomes []outcome
}

type outcome struct {
	route      string
	sent, took time.Duration
	err        error
	early      bool
}

type handler func(context.Context)

func newLimiter(t testing.TB, cfg Config, opts Options) *Limiter {
	t.Helper()
	l, err := New(config.Fixed(cfg), "test", opts)
	if err != nil {
		t.Fatal(err)
	}
	l.scheduler.yield, l.scheduler.roundTrip = func() {}, func() {}
	l.scheduler.runnable = func() int64 { return 0 }
	return l
}

func simulate(t testing.TB, seed uint64) *simulation {
	return &simulation{Limiter: newLimiter(t, DefaultConfig(), Options{}), start: time.Now(), random: rand.New(rand.NewPCG(seed, 1))}
}

// draw returns a random duration, for which pick gives the seconds.
func (s *simulation) draw(pick func(*rand.Rand) float64) time.Duration {
	s.mu.Lock()
	defer s.mu.Unlock()
	return time.Duration(pick(s.random) * float64(time.Second))
}

func (s *simulation) call(route string, handle handler) error {
	ctx, sent := context.Background(), time.Now()
	if s.timeout > 0 {
		var cancel context.CancelFunc
		ctx, cancel = context.WithTimeout(ctx, s.timeout)
		defer cancel()
	}
	err := ErrOverloaded
	early := s.early && s.Route(route).RefuseEarly()
	if !early {
		err = s.serve(ctx, route, handle)
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	s.outcomes = append(s.outcomes, outcome{route, sent.Sub(s.start), time.Since(sent), err, early})
	return err
}

func (s *simulation) serve(ctx context.Context, route string, handle handler) error {
	if s.cpu != nil {
		s.cpu <- struct{}{}
		defer func() { <-s.cpu }()
	}
	var c Call
	if err := c.Admit(ctx, s.Route(route)); err != nil {
		time.Sleep(s.refusal)
		return err
	}
	handle(context.WithValue(ctx, ContextKey{}, &c))
	c.End()
	return ctx.Err()
}

// offer sends calls at random moments, at the given rate, and does not wait for replies.
func (s *simulation) offer(route string, perSecond float64, duration time.Duration, handle handler) {
	for end := time.Now().Add(duration); time.Now().Before(end); {
		s.running.Go(func() { _ = s.call(route, handle) })
		time.Sleep(s.draw(func(r *rand.Rand) float64 { return r.ExpFloat64() / perSecond }))
	}
}

// callers each send a call when their last has been answered, and pause after a refusal.
func (s *simulation) callers(route string, n int, duration time.Duration, handle handler) {
	end := time.Now().Add(duration)
	for range n {
		s.running.Go(func() {
			for time.Now().Before(end) {
				if s.call(route, handle) != nil {
					time.Sleep(s.draw((*rand.Rand).Float64))
				}
			}
		})
	}
	time.Sleep(duration)
}

// summary describes the calls that were sent in a span of time.
type summary struct {
	served, refused int
	early           int // of those that were refused
	firstRefusal    time.Duration
	p99             time.Duration // of those that were served
}

func (s *simulation) between(from, to time.Duration) summary {
	s.running.Wait()
	sum := summary{firstRefusal: to}
	var took []time.Duration
	for _, o := range s.outcomes {
		switch {
		case o.sent < from || o.sent >= to:
		case o.err == nil:
			took = append(took, o.took)
		case o.err == ErrOverloaded: //nolint:errorlint // it is never wrapped
			sum.refused, sum.firstRefusal = sum.refused+1, min(sum.firstRefusal, o.sent)
			if o.early {
				sum.early++
			}
		}
	}
	slices.Sort(took)
	if len(took) > 0 {
		sum.served, sum.p99 = len(took), took[len(took)*99/100]
	}
	return sum
}

func (s *simulation) all() summary { return s.between(0, time.Hour) }

func (s *simulation) expectNoRefusal(t *testing.T) {
	t.Helper()
	if got := s.all(); got.refused > 0 {
		t.Errorf("%+v", got)
	}
	time.Sleep(second) // for the last probe
}

func sleeps(d time.Duration) handler { return func(context.Context) { time.Sleep(d) } }

func (s *simulation) sleepsFor(pick func(*rand.Rand) float64) handler {
	return func(context.Context) { time.Sleep(s.draw(pick)) }
}

// pausesBetween holds up the work that begins in a span of time, until that ends.
func (s *simulation) pausesBetween(from, to time.Duration, work handler) handler {
	return func(ctx context.Context) {
		if now := time.Since(s.start); now > from {
			time.Sleep(to - now)
		}
		work(ctx)
	}
}

// pool is a dependency that works on so many calls at once, in the order of their arrival.
func pool(size int, work handler) handler {
	slots := make(chan struct{}, size)
	return func(ctx context.Context) {
		select {
		case slots <- struct{}{}:
			work(ctx)
			<-slots
		case <-ctx.Done():
		}
	}
}

// unorderedPool gives a free slot to any of the calls that wait, as database/sql does.
func (s *simulation) unorderedPool(size int, work handler) handler {
	var waiting []chan struct{}
	return func(ctx context.Context) {
		turn := make(chan struct{})
		s.mu.Lock()
		if size > 0 {
			size--
			close(turn)
		} else {
			waiting = append(waiting, turn)
		}
		s.mu.Unlock()
		<-turn
		work(ctx)
		s.mu.Lock()
		defer s.mu.Unlock()
		if len(waiting) == 0 {
			size++
			return
		}
		i := s.random.IntN(len(waiting))
		close(waiting[i])
		waiting = slices.Delete(waiting, i, i+1)
	}
}
