// Standalone runs a Controller and a Supervisor with no fx: a required store, and
// an optional worker for each tenant named on the command line.
package main

import (
	"context"
	"errors"
	"fmt"
	"io"
	"log"
	"os"
	"time"

	"github.com/keelson/keelson/lifecycle"
)

// store stands for a connection that each generation opens anew.
type store struct {
	lifecycle.Handle[*log.Logger]
	out io.Writer
}

func (s *store) Run(ctx context.Context, ready func()) error {
	s.Publish(ctx, log.New(s.out, "", 0))
	ready()
	<-ctx.Done()
	return s.Withdraw(lifecycle.StopContext(ctx))
}

func (s *store) worker(tenant string) lifecycle.Service {
	return lifecycle.Worker(func(ctx context.Context) error {
		for tick := time.Tick(time.Second); ; {
			err := s.Use(ctx, func(l *log.Logger) error { return l.Output(0, "working for "+tenant) })
			if err != nil {
				return err
			}
			select {
			case <-tick:
			case <-ctx.Done():
				return nil
			}
		}
	})
}

func build(out io.Writer, tenants []string) (*lifecycle.Controller, error) {
	c, workers, s := lifecycle.NewController(), lifecycle.NewSupervisor(), &store{out: out}
	return c, errors.Join(
		c.Register("store", s, lifecycle.Provides(s)),
		c.Register("workers", workers, lifecycle.After("store")),
		workers.Sync(context.Background(), tenants, s.worker),
	)
}

func main() {
	tenants := os.Args[1:]
	if len(tenants) == 0 {
		tenants = []string{"acme"}
	}
	c, err := build(os.Stdout, tenants)
	if err != nil {
		fmt.Fprintln(os.Stderr, err)
		os.Exit(2)
	}
	c.HandleSignals()
	_ = c.Start(context.Background()) // a failed start is logged, and is in the outcome
	os.Exit(c.Wait().ExitCode())
}
