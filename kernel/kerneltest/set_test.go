package kerneltest_test

import (
	"context"
	"errors"
	"strings"
	"sync/atomic"
	"testing"

	"github.com/keelson/keelson/kernel"
	"github.com/keelson/keelson/kernel/config"
	"github.com/keelson/keelson/kernel/kerneltest"
	"github.com/keelson/keelson/lifecycle"
)

func TestAKeyCanBeChangedInARunningApplication(t *testing.T) {
	type pool struct{ Size int }
	var inUse atomic.Int64
	app := kerneltest.Start(t, kernel.Config("pool", pool{Size: 1}), kernel.Service("pool", func(cfg *config.Live[pool]) lifecycle.Func {
		return func(ctx context.Context, ready func()) error {
			size := cfg.Get(ctx).Size
			if size > 100 {
				return errors.New("too many connections")
			}
			inUse.Store(int64(size))
			ready()
			<-ctx.Done()
			return nil
		}
	}))

	app.Set("pool.size", 2)
	if inUse.Load() != 2 {
		t.Errorf("the size is %d, want 2", inUse.Load())
	}
	for key, want := range map[string]string{"pool.size": "too many connections", "pool.sise": "the nearest is pool.size"} {
		if err := app.TrySet(key, 101); err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("%s: got %v, want an error with %q", key, err, want)
		}
	}
	app.WaitState("pool", lifecycle.Up)
	if inUse.Load() != 2 {
		t.Errorf("the size is %d after a refused change, want 2", inUse.Load())
	}
}
