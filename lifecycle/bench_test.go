package lifecycle_test

import (
	"context"
	"strconv"
	"sync"
	"testing"

	"github.com/keelson/keelson/lifecycle"
)

// examples/compare has these rows beside their peers. Here they measure the core alone.

func BenchmarkStop100000Children(b *testing.B) {
	var running sync.WaitGroup
	child := lifecycle.Worker(func(ctx context.Context) error {
		running.Done()
		<-ctx.Done()
		return nil
	})
	for b.Loop() {
		b.StopTimer()
		c, s := lifecycle.NewController(lifecycle.WithLogger(nil)), lifecycle.NewSupervisor()
		succeed(b, c.Register("children", s))
		succeed(b, c.Start(b.Context()))
		running.Add(100_000)
		for i := range 100_000 {
			succeed(b, s.Attach(strconv.Itoa(i), child))
		}
		running.Wait()
		b.StartTimer()
		succeed(b, c.Stop(b.Context()))
	}
}

func BenchmarkStartAndStop1000Hooks(b *testing.B) {
	nothing := func(context.Context) error { return nil }
	options := []lifecycle.Option{lifecycle.AfterEarlier(), lifecycle.NoRestart()}
	for b.Loop() {
		c := lifecycle.NewController(lifecycle.WithLogger(nil))
		for i := range 1000 {
			succeed(b, c.Register(strconv.Itoa(i), lifecycle.Hooks(nothing, nothing), options...))
		}
		succeed(b, c.Start(b.Context()))
		succeed(b, c.Stop(b.Context()))
	}
}

func succeed(b *testing.B, err error) {
	if err != nil {
		b.Fatal(err)
	}
}
