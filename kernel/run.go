package kernel

import (
	"context"
	"log/slog"
	"slices"
	"sync"
	"time"

	"go.uber.org/fx"

	"github.com/keelson/keelson/kernel/internal/logsink"
	"github.com/keelson/keelson/lifecycle"
	"github.com/keelson/keelson/lifecycle/bridge"
)

// maxRollbackReserve is the most by which a start gives up before fx's deadline.
const maxRollbackReserve = 3 * time.Second

// start is the OnStart that fx runs.
func (k *core) start(ctx context.Context) error {
	if k.main != nil {
		defer close(k.main.startOver)
	}
	k.logs.closed.Store(false)
	k.logs.sink.SetStopping(false)
	log := k.buildLogger()
	startLimit, stopLimit := k.limits()
	startLimit = raisedByCaller(ctx, startLimit, k.config.Load().startTimeoutSet)

	notice := &stopNotice{core: k, begun: make(chan struct{})}
	err := k.controller.Configure(
		lifecycle.WithLogger(slog.New(survivingHandler{slogHandler(log.Logger)})),
		lifecycle.WithStartLimit(startLimit),
		lifecycle.WithStopLimit(stopLimit),
		lifecycle.WithDrainDelay(k.drainDelay()),
		lifecycle.WithOnStop(notice.stopBegins),
	)
	if err != nil {
		return err
	}
	opts := bridge.StartOptions{Deadline: k.startDeadline(ctx, startLimit), Events: k.hookEvents(), BeforeOnStop: k.beforeOnStop}
	//keelson:ignore startctx it is kept for the rollback of a failed start, which fx bounds by the same context
	started := lifecycle.Go(func() error { return k.hooks.Start(ctx, opts) })
	select {
	case err = <-started:
	case <-notice.begun:
		// This brings the end of the rollback within fx's deadline. Its errors are left
		// for stop to return, which fx calls next.
		_ = k.controller.Stop(ctx)
		err = <-started
	}
	if err != nil {
		k.logs.flush()
		return err
	}
	k.reloader.start(log.Logger)
	notice.startSucceeded()
	return nil
}

// stop is the OnStop that fx runs.
func (k *core) stop(ctx context.Context) error {
	if k.fx.HandlesSignals() {
		// With `app | tee` and Ctrl-C, the reader goes at about the time that the stop begins.
		release := logsink.DiscardSIGPIPE()
		defer release()
	}
	k.logsStopping()
	defer k.logs.flush()
	defer k.reloader.stop()
	_, limit := k.limits()
	k.controller.SetStopLimit(raisedByCaller(ctx, limit, k.config.Load().stopTimeoutSet))
	return k.hooks.Stop(ctx)
}

func (k *core) logsStopping() {
	logsink.SurviveClosedOutput()
	k.logs.sink.SetStopping(true)
}

// limits returns start.timeout and stop.timeout. Unless the key has been set, a longer
// fx.StartTimeout or fx.StopTimeout takes its place.
func (k *core) limits() (start, stop time.Duration) {
	fxStart, fxStop := k.fx.Timeouts()
	limit := func(own time.Duration, isSet bool, fxOwn time.Duration) time.Duration {
		if isSet || fxOwn <= fx.DefaultTimeout {
			return own
		}
		return max(own, fxOwn)
	}
	own := k.config.Load()
	return limit(own.start.Timeout, own.startTimeoutSet, fxStart), limit(own.stop.Timeout, own.stopTimeoutSet, fxStop)
}

// useLimits puts the sections "start" and "stop" in force after a reload.
func (k *core) useLimits(own ownConfig) {
	before := *k.config.Swap(&own)
	before.log, before.reload = own.log, own.reload
	if before != own { // or a limit that the caller of the start has raised would be lost
		start, stop := k.limits()
		k.controller.SetLimits(start, stop, k.drainDelay())
	}
}

// raisedByCaller returns the time until the deadline of ctx if that is longer than limit,
// unless the limit's key has been set.
func raisedByCaller(ctx context.Context, limit time.Duration, isSet bool) time.Duration {
	if deadline, limited := ctx.Deadline(); limited && !isSet {
		return max(limit, time.Until(deadline))
	}
	return limit
}

// startDeadline returns the deadline that OnStart hooks are given. It is zero if the
// caller of app.Start set none, since the hooks may then keep their context for good.
func (k *core) startDeadline(ctx context.Context, limit time.Duration) time.Time {
	if deadline, limited := ctx.Deadline(); limited {
		// fx returns at its deadline whatever is going on, so the start gives up in time
		// to roll back and to name what held it up.
		left := time.Until(deadline)
		return time.Now().Add(min(limit, left-min(left/4, maxRollbackReserve)))
	}
	if k.main != nil {
		return time.Now().Add(limit)
	}
	return time.Time{}
}

// drainDelay is what was set; or else, under Main, the default if there is ingress.
func (k *core) drainDelay() time.Duration {
	own := k.config.Load()
	stop := own.stop
	if k.main != nil && k.main.command != nil {
		return 0 // no load balancer sends work to a command
	}
	if own.drainDelaySet {
		return stop.DrainDelay
	}
	ingress := func(s lifecycle.ServiceStatus) bool { return s.Phase == lifecycle.Ingress }
	if k.main != nil && slices.ContainsFunc(k.controller.Status().Services, ingress) {
		return min(stop.DrainDelay, stop.Timeout/2)
	}
	return 0
}

// stopNotice tells fx of a stop that the controller has begun by itself, as when a service
// gives up. A start that fails needs no notice, since app.Start returns its error.
type stopNotice struct {
	core  *core
	begun chan struct{}

	mu       sync.Mutex // guards the rest
	started  bool
	stopping bool
	failure  error
}

func (n *stopNotice) stopBegins(failure error) {
	n.core.logsStopping()
	if n.core.main != nil {
		n.core.main.discardBlockedOutput(n.core.logs.warnings)
	}
	close(n.begun)
	n.update(func() { n.stopping, n.failure = true, failure })
}

func (n *stopNotice) startSucceeded() { n.update(func() { n.started = true }) }

// update applies a change, and calls the shutdowner once both things have happened.
func (n *stopNotice) update(change func()) {
	n.mu.Lock()
	change()
	due, failure := n.started && n.stopping, n.failure
	n.mu.Unlock()
	if !due || n.core.main != nil {
		return
	}
	// Without a failure there is no code to give, and one that the program gave must stand.
	var opts []fx.ShutdownOption
	if failure != nil {
		opts = append(opts, fx.ExitCode(lifecycle.Outcome{Failure: failure}.ExitCode()))
	}
	_ = n.core.shutdowner.Shutdown(opts...) // it fails only if fx has been told already
}
