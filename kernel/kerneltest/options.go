package kerneltest

import (
	"context"
	"time"

	"go.uber.org/fx"
)

// Option adjusts what a test waits for and accepts. As an fx.Option given to [Start] it
// holds for the whole test; given to a restartability check, for that check.
type Option struct {
	fx.Option
	apply func(*settings)
}

type settings struct {
	patience    time.Duration
	stopWithin  time.Duration
	generations int
	exercise    func(context.Context) error
	ignored     []string
}

func defaultSettings() settings {
	return settings{
		patience: 30 * time.Second, stopWithin: 3 * time.Second, generations: 4,
		ignored: []string{
			// Each of these serves the whole process, and is begun by whichever test needs it first.
			"os/signal.loop",
			"nats-server/v2/server/ats.Register",
		},
	}
}

func newOption(apply func(*settings)) Option { return Option{fx.Invoke(apply), apply} }

// Patience is how long a wait lasts before it fails the test. The default is 30 s. Under
// testing/synctest it is on the bubble's clock, so a wait for an hour of backoff needs more.
func Patience(d time.Duration) Option { return newOption(func(s *settings) { s.patience = d }) }

// IgnoreLeaks excuses the goroutines whose stack holds one of the texts, such as
// "net/http.(*persistConn)" for the idle connections of http.DefaultClient.
func IgnoreLeaks(texts ...string) Option {
	return newOption(func(s *settings) { s.ignored = append(s.ignored, texts...) })
}

// StopWithin is the longest stop that a restartability check accepts. The default is 3 s.
func StopWithin(d time.Duration) Option { return newOption(func(s *settings) { s.stopWithin = d }) }

// Generations is how many generations a restartability check runs. The default is 4,
// and the least is 3, since fewer cannot show that the number of goroutines grows.
func Generations(n int) Option { return newOption(func(s *settings) { s.generations = max(n, 3) }) }

// Exercise makes a restartability check call use once in each generation, while it is
// up. That finds a service that says it is ready and no longer works.
func Exercise(use func(context.Context) error) Option {
	return newOption(func(s *settings) { s.exercise = use })
}
