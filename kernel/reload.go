package kernel

import (
	"context"
	"fmt"
	"reflect"
	"sync"
	"time"

	"go.uber.org/zap"

	"github.com/keelson/keelson/kernel/internal/settings"
	"github.com/keelson/keelson/lifecycle"
	"github.com/keelson/keelson/probes"
)

// watchInterval is how often the files are read. A change counts once it has been seen
// twice, so it is found within two intervals.
const watchInterval = 500 * time.Millisecond

// Reloader changes the configuration of a running program. [Module] provides it.
//
// A reload reads and validates every source, puts the new values in force, restarts the
// services that have read a changed section with [config.Live.Get], in start order, and waits
// for each. If one fails, all return to the last good values. It happens by itself when a
// configuration file or a secret's file changes.
//
// It is safe for concurrent use.
type Reloader struct {
	core   *core
	wake   chan struct{} // holds a value when next is waiting
	report func()        // tells the probes that the status has changed

	mu      sync.Mutex     // guards the rest
	next    *reloadRequest // nil unless a reload has been asked for and has not begun
	stopped bool
	ended   chan struct{} // closed when the goroutine has returned; nil before the start
	status  ReloadStatus
	since   time.Time     // when the status last turned degraded
	changed chan struct{} // see Changed
}

// reloadRequest is one reload that any number of callers wait for.
type reloadRequest struct {
	done   chan struct{}
	result reloadResult
}

func (q *reloadRequest) answer(result reloadResult) {
	if q != nil {
		q.result = result
		close(q.done)
	}
}

var errReloadStopped = fmt.Errorf("the configuration is not reloaded, because the program is stopping: %w", lifecycle.ErrStopped)

func newReloader(k *core) *Reloader {
	r := &Reloader{core: k, wake: make(chan struct{}, 1), changed: make(chan struct{})}
	for _, own := range ownSections() {
		k.store.inForce.Follow(settings.SectionID{Name: own.name, Type: reflect.TypeOf(own.defaults)})
	}
	registry := k.controller.Probes()
	r.report = registry.Source(r.results)
	// None of these can fail, since nothing of the program's has been given the registry yet.
	_ = registry.Section("reload", func() any { return r.Status() })
	_ = registry.Table("reload", []string{"From", "To"}, r.rows)
	_ = registry.Control(probes.Control{
		Name: "reload", Label: "Reload", Help: "read the configuration again, and restart the services that it changes", Run: r.control,
	})
	return r
}

// Reload reloads the configuration, and returns why it was refused if it was. Calls that
// arrive during a reload share the next one, and a call during the start waits for that to
// end. If ctx ends first, the reload goes on. Once the program is stopping, the error wraps
// [lifecycle.ErrStopped].
func (r *Reloader) Reload(ctx context.Context) error { return r.reloadAndWait(ctx).err }

// Request asks for a reload, and does not wait for it.
func (r *Reloader) Request() { r.request() }

func (r *Reloader) reloadAndWait(ctx context.Context) reloadResult {
	request := r.request()
	select {
	case <-request.done:
		return request.result
	case <-ctx.Done():
		return reloadResult{err: fmt.Errorf("the reload has not ended yet: %w", context.Cause(ctx))}
	}
}

func (r *Reloader) request() *reloadRequest {
	r.mu.Lock()
	defer r.mu.Unlock()
	if r.next != nil {
		return r.next
	}
	request := &reloadRequest{done: make(chan struct{})}
	if r.stopped {
		request.answer(reloadResult{err: errReloadStopped})
		return request
	}
	r.next = request
	select {
	case r.wake <- struct{}{}:
	default:
	}
	return request
}

// start begins to reload, once the program has started, until it begins to stop.
func (r *Reloader) start(log *zap.Logger) {
	stopping := r.core.controller.Stopping()
	r.mu.Lock()
	defer r.mu.Unlock()
	ended := make(chan struct{})
	r.stopped, r.ended = false, ended
	e := newReloadEngine(r.core, log.Named("config"))
	ctx, cancel := context.WithCancel(context.Background())
	go func() {
		defer close(ended)
		var running sync.WaitGroup
		running.Go(func() { r.run(ctx, e) })
		<-stopping
		cancel()
		r.refuseRequests()
		running.Wait()
	}()
}

// stop is called when the program has stopped. It waits only briefly for a reload, which may
// be stuck in reading a file or in the program's own logger.
func (r *Reloader) stop() {
	r.refuseRequests()
	r.mu.Lock()
	ended := r.ended
	r.mu.Unlock()
	if ended != nil {
		awaitAtMost(ended, time.Second)
	}
}

func (r *Reloader) refuseRequests() {
	r.mu.Lock()
	defer r.mu.Unlock()
	r.next.answer(reloadResult{err: errReloadStopped})
	r.stopped, r.next = true, nil
}

// run makes every reload, so there is only one at a time.
func (r *Reloader) run(ctx context.Context, e *reloadEngine) {
	defer e.releaseReadiness()
	for ctx.Err() == nil {
		var tick <-chan time.Time
		if e.needsTicks() {
			tick = time.After(watchInterval)
		}
		select {
		case <-ctx.Done():
		case <-r.wake:
			r.perform(ctx, e, causeRequest)
		case <-tick:
			if cause, due := e.due(); due {
				r.perform(ctx, e, cause)
			}
		}
	}
}

func (r *Reloader) perform(ctx context.Context, e *reloadEngine, cause reloadCause) {
	var request *reloadRequest
	if cause == causeRequest {
		r.mu.Lock()
		request, r.next = r.next, nil
		r.mu.Unlock()
	}
	before := r.update(func(s *ReloadStatus) { s.Started++ })
	result := e.reload(ctx, cause)
	r.core.useLimits(e.good.own)
	e.logResult(result, cause, before)
	r.update(result.record)
	request.answer(result)
}
