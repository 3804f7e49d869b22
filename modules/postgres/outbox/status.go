package outbox

import (
	"context"
	"fmt"
	"time"

	"github.com/jackc/pgx/v5"
	"github.com/prometheus/client_golang/prometheus"

	"github.com/keelson/keelson/lifecycle"
	"github.com/keelson/keelson/probes"
)

// backlog is what the tables held when the check last read them. All replicas see the same.
type backlog struct {
	waiting int64
	oldest  time.Duration
	// setAside counts those messages, and latestSetAside names one.
	setAside       int64
	latestSetAside string
}

// readBacklog counts up to 10,000 rows. Beyond that it goes by the positions, which costs
// the same however long the outage, and counts the rows that were rolled back too.
const readBacklog = `SELECT
	(SELECT CASE WHEN count(*) < 10000 THEN count(*) ELSE (SELECT max(position) FROM keelson_outbox) - min(position) + 1 END
		FROM (SELECT position FROM keelson_outbox ORDER BY position LIMIT 10000) AS oldest),
	coalesce((SELECT clock_timestamp() - created_at FROM keelson_outbox ORDER BY position LIMIT 1), '0'),
	(SELECT count(*) FROM keelson_outbox_set_aside),
	coalesce((SELECT format('"%s" (%s)', id, reason) FROM keelson_outbox_set_aside ORDER BY position DESC LIMIT 1), '')`

// checkLimit is how long a check waits for the database, which is less than a check may take.
const checkLimit = 1500 * time.Millisecond

// LifecycleOptions makes the outbox a [lifecycle.Configured]. Its check can only degrade.
func (o *Outbox) LifecycleOptions() []lifecycle.Option {
	return []lifecycle.Option{lifecycle.Checks(degrading(o.check, 2*time.Second, o.recheck))}
}

// degrading returns a check that passes as degraded when f fails, or is too slow.
func degrading(f func(context.Context) error, interval time.Duration, wake <-chan struct{}) probes.Check {
	return probes.Check{Interval: interval, Timeout: time.Minute, Wake: wake, Run: func(ctx context.Context) error {
		ctx, cancel := context.WithTimeout(ctx, checkLimit)
		defer cancel()
		if err := f(ctx); err != nil {
			return fmt.Errorf("%w: %w", probes.ErrDegraded, err)
		}
		return nil
	}}
}

func (o *Outbox) check(ctx context.Context) error {
	var b backlog
	// The planner is kept to the index for the same reason as in a round.
	err := o.db.TxWith(ctx, pgx.TxOptions{BeginQuery: "BEGIN ISOLATION LEVEL READ COMMITTED; SET LOCAL enable_seqscan = off; SET LOCAL jit = off"}, func(tx pgx.Tx) error {
		return tx.QueryRow(ctx, readBacklog).Scan(&b.waiting, &b.oldest, &b.setAside, &b.latestSetAside)
	})
	if err != nil {
		return fmt.Errorf("the backlog cannot be read: %w", err)
	}
	o.backlog.Store(&b)
	return o.problem(&b)
}

func (o *Outbox) problem(b *backlog) error {
	if paused := o.paused.Load(); paused != nil {
		return fmt.Errorf("the relay is paused with a backlog of %d: %w", b.waiting, *paused)
	}
	if b.oldest > o.config.Current().DegradedAfter {
		return fmt.Errorf("the oldest of a backlog of %d has waited for %v", b.waiting, b.oldest.Round(time.Second))
	}
	if b.setAside > 0 {
		return fmt.Errorf("%d set aside; the latest is message %s", b.setAside, b.latestSetAside)
	}
	return nil
}

func (o *Outbox) addStatus(registry *probes.Registry) error {
	return registry.Table("outbox", []string{"Backlog", "Oldest", "Set aside", "Relayed"}, func(yield func(probes.Row) bool) {
		b := o.backlog.Load()
		row := probes.Row{Name: "outbox", State: "relaying", Cells: []probes.Cell{
			probes.Count(b.waiting), probes.Text(b.oldest.Round(time.Millisecond).String()), probes.Count(b.setAside), probes.Count(o.relayed.Load()),
		}}
		if o.paused.Load() != nil {
			row.State = "paused"
		}
		if err := o.problem(b); err != nil {
			row.Severity, row.Problem = probes.SeverityWarn, err.Error()
		}
		yield(row)
	})
}

func (o *Outbox) metrics() []prometheus.Collector {
	gauge := func(name, help string, read func(*backlog) float64) prometheus.Collector {
		return prometheus.NewGaugeFunc(prometheus.GaugeOpts{Name: name, Help: help}, func() float64 { return read(o.backlog.Load()) })
	}
	return []prometheus.Collector{
		gauge("keelson_outbox_backlog_messages", "Committed messages that the bus has not stored yet.", func(b *backlog) float64 { return float64(b.waiting) }),
		gauge("keelson_outbox_backlog_age_seconds", "How long the first of them has waited.", func(b *backlog) float64 { return b.oldest.Seconds() }),
		gauge("keelson_outbox_set_aside_messages", "Messages that the bus refused for good.", func(b *backlog) float64 { return float64(b.setAside) }),
		prometheus.NewCounterFunc(prometheus.CounterOpts{Name: "keelson_outbox_relayed_total", Help: "Messages that this process has passed to the bus."},
			func() float64 { return float64(o.relayed.Load()) }),
	}
}
