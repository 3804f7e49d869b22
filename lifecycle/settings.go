package lifecycle

import (
	"cmp"
	"log/slog"
	"time"
)

// The limits of a controller that is given none.
const (
	DefaultStartLimit = 60 * time.Second
	DefaultStopLimit  = 25 * time.Second
)

// ControllerOption adjusts a whole [Controller].
type ControllerOption func(*settings)

type settings struct {
	logger     *slog.Logger
	startLimit time.Duration
	stopLimit  time.Duration
	drainDelay time.Duration
	stayUp     bool
	onStop     func(failure error)
}

// WithLogger logs to logger instead of [slog.Default]. Nil logs nothing.
func WithLogger(logger *slog.Logger) ControllerOption {
	return func(s *settings) { s.logger = cmp.Or(logger, slog.New(slog.DiscardHandler)) }
}

// WithStartLimit bounds the whole start, and each restart of a service or a child that
// has no [StartTimeout]. Zero means [DefaultStartLimit].
func WithStartLimit(d time.Duration) ControllerOption {
	return func(s *settings) { s.startLimit = cmp.Or(d, DefaultStartLimit) }
}

// WithStopLimit bounds the whole stop, drain delay included. Zero means
// [DefaultStopLimit].
func WithStopLimit(d time.Duration) ControllerOption {
	return func(s *settings) { s.stopLimit = cmp.Or(d, DefaultStopLimit) }
}

// WithDrainDelay keeps everything serving for d after the program turns unready,
// so that load balancers notice before the servers go. It applies when Stop or
// SIGTERM ends a program that is up, and takes at most two thirds of the limit.
func WithDrainDelay(d time.Duration) ControllerOption {
	return func(s *settings) { s.drainDelay = d }
}

// WithStayUp keeps the program running, unready, when a service gives up or is
// abandoned. [Controller.Restart] can bring the service back.
func WithStayUp() ControllerOption {
	return func(s *settings) { s.stayUp = true }
}

// WithOnStop calls f, on a goroutine of its own, when a stop begins by any means
// but [Controller.Stop]. It is given the failure that caused it, if one did. No
// service is asked to stop until f has returned or a second has passed.
func WithOnStop(f func(failure error)) ControllerOption {
	return func(s *settings) { s.onStop = f }
}

func (s *settings) validate() error {
	return cmp.Or(notNegative("the start limit", s.startLimit), notNegative("the stop limit", s.stopLimit))
}
