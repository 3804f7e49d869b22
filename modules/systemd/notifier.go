package systemd

import (
	"cmp"
	"context"
	"fmt"
	"net"
	"slices"
	"strings"
	"time"
	"unicode"

	"github.com/coreos/go-systemd/v22/daemon"
	"go.uber.org/zap"

	"github.com/keelson/keelson/kernel"
	"github.com/keelson/keelson/lifecycle"
	"github.com/keelson/keelson/probes"
)

const (
	// minInterval spaces the attempts to reach systemd, and the status lines of a check that flaps.
	minInterval = 250 * time.Millisecond
	// maxStatusLength, in runes, keeps a message under the 4,096 bytes that systemd reads.
	maxStatusLength = 900
	maxProblems     = 3
)

// Notifier is a [lifecycle.Service] that sends READY=1 when readiness first passes,
// STATUS= whenever health changes, RELOADING=1 and READY=1 around a reload, STOPPING=1 when the stop begins, and WATCHDOG=1 for as
// long as liveness passes. A socket that cannot be reached is logged and tried again,
// and never fails the program.
type Notifier struct {
	config   Config
	health   *probes.Registry
	log      *zap.Logger
	reloader *kernel.Reloader // nil without the kernel
}

// New returns a notifier that follows health, usually a controller's Probes. A nil log
// logs nothing.
func New(cfg Config, health *probes.Registry, log *zap.Logger) *Notifier {
	return &Notifier{config: cfg, health: health, log: cmp.Or(log, zap.NewNop()).Named("systemd")}
}

// LifecycleOptions puts the notifier in the Ops phase, so that it reports on the whole
// start and the whole stop.
func (n *Notifier) LifecycleOptions() []lifecycle.Option {
	return []lifecycle.Option{lifecycle.InPhase(lifecycle.Ops)}
}

// Run reports until ctx ends.
func (n *Notifier) Run(ctx context.Context, ready func()) error {
	if n.config.Socket == "" {
		ready()
		<-ctx.Done()
		return nil
	}
	var watchdog <-chan time.Time
	if n.config.Watchdog > 0 {
		// At half the limit, as is usual, one tick that found liveness down would be fatal.
		ticker := time.NewTicker(max(n.config.Watchdog/4, time.Millisecond))
		defer ticker.Stop()
		watchdog = ticker.C
	}
	c := generation{Notifier: n, stop: lifecycle.ProgramStopping(ctx), pingDue: watchdog != nil}
	c.update()
	ready()

	for stopBegan := c.stop; ctx.Err() == nil; {
		changed := n.health.Changed()
		var reloaded <-chan struct{}
		if n.reloader != nil {
			reloaded = n.reloader.Changed()
		}
		var retry <-chan time.Time
		sent := c.update()
		if c.failing || sent && c.told.ready {
			changed, retry = nil, time.After(minInterval)
		}
		select {
		case <-changed:
		case <-reloaded:
		case <-retry:
		case <-watchdog:
			c.pingDue = true
		case <-stopBegan:
			stopBegan = nil
		case <-ctx.Done():
		}
	}
	c.update() // a quick stop may have begun and reached this service at once
	return nil
}

// generation is what one call of Run remembers of what it has told systemd.
type generation struct {
	*Notifier
	stop    <-chan struct{}
	told    unitState
	pingDue bool
	failing bool
}

type unitState struct {
	ready, stopping bool
	status          string
	reloads         int // how many have begun
	reloading       bool
}

// update tells systemd what it does not know yet, and reports whether there was any.
func (c *generation) update() bool {
	readiness, liveness := c.health.Report(probes.Readiness), c.health.Report(probes.Liveness)
	now := unitState{ready: c.told.ready || readiness.Passes(), status: describe(readiness, liveness)}
	select {
	case <-c.stop:
		now.stopping = true
	default:
	}

	var lines []string
	var reloads kernel.ReloadStatus
	if c.reloader != nil {
		reloads = c.reloader.Status()
	}
	now.reloads = reloads.Started
	switch {
	case now.ready && !c.told.ready:
		lines = append(lines, daemon.SdNotifyReady)
	case !now.ready || now.stopping:
	case now.reloads != c.told.reloads:
		// systemd waits for this even if the reload is already over, and for READY=1 in a later message.
		now.reloading = true
		lines = append(lines, daemon.SdNotifyReloading, daemon.SdNotifyMonotonicUsec())
	case c.told.reloading && reloads.Finished < reloads.Started:
		now.reloading = true
	case c.told.reloading:
		lines = append(lines, daemon.SdNotifyReady)
	}
	if now.stopping && !c.told.stopping {
		lines = append(lines, daemon.SdNotifyStopping)
	}
	if now.status != c.told.status {
		lines = append(lines, "STATUS="+now.status)
	}
	ping := c.pingDue && liveness.Passes()
	if ping {
		lines = append(lines, daemon.SdNotifyWatchdog)
	}
	if len(lines) == 0 {
		return false
	}

	err := c.send(strings.Join(lines, "\n"))
	if err == nil {
		c.told, c.pingDue = now, c.pingDue && !ping
	} else if !c.failing {
		c.log.Warn("cannot notify systemd; trying again", zap.Error(err))
	}
	c.failing = err != nil
	return true
}

// send differs from daemon.SdNotify in having a deadline: a full socket would hold that,
// and the stop with it, for ever.
func (n *Notifier) send(message string) error {
	conn, err := net.Dial("unixgram", n.config.Socket)
	if err != nil {
		return err
	}
	defer conn.Close()
	if err := conn.SetWriteDeadline(time.Now().Add(minInterval)); err != nil {
		return err
	}
	_, err = conn.Write([]byte(message))
	return err
}

// describe returns one line. A line break in a reason would begin another assignment.
func describe(readiness, liveness probes.Report) string {
	verdict, problems := "not ready", readiness.Problems
	switch {
	case !liveness.Passes():
		verdict, problems = "not live", liveness.Problems
	case readiness.Status == probes.OK && liveness.Status == probes.OK:
		return "ready"
	case readiness.Passes():
		verdict, problems = "degraded", slices.Concat(problems, liveness.Problems)
	}
	var reasons []string
	for _, p := range problems[:min(len(problems), maxProblems)] {
		reasons = append(reasons, fmt.Sprintf("%s (%s)", p.Name, p.Reason))
	}
	if more := len(problems) - maxProblems; more > 0 {
		reasons = append(reasons, fmt.Sprintf("and %d more", more))
	}
	// Map also replaces what is not UTF-8, for which systemd would drop the line.
	return strings.Map(func(r rune) rune {
		if unicode.IsControl(r) {
			return ' '
		}
		return r
	}, fmt.Sprintf("%s: %.*s", verdict, maxStatusLength, strings.Join(reasons, ", ")))
}
