//go:build unix

package natsbus_test

import (
	"context"
	"errors"
	"fmt"
	"math/rand/v2"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"syscall"
	"testing"
	"time"

	"go.uber.org/fx"

	"github.com/keelson/keelson/kernel"
	"github.com/keelson/keelson/lifecycle"
	"github.com/keelson/keelson/modules/bus"
	"github.com/keelson/keelson/modules/internal/natstest"
)

// failing publishes in bursts to each kind of subscription, whose handlers often fail.
func failing() fx.Option {
	handler := func(_ context.Context, m bus.Message) error {
		time.Sleep(rand.N(20 * time.Millisecond))
		if m.Attempt > 3 {
			return nil
		}
		return []error{errors.New("not yet"), lifecycle.ErrUnavailable, nil, nil}[rand.N(4)]
	}
	subscriptions := map[string]string{"a": "orders.a", "all": "orders.>", "aged": "aged.a", "print": "jobs.print", "scan": "jobs.scan", "tasks": "tasks.>"}
	options := []fx.Option{
		bus.Stream(bus.StreamConfig{Name: "AGED", Subjects: []string{"aged.>"}, MaxAge: time.Hour}),
		bus.Stream(bus.StreamConfig{Name: "JOBS", Subjects: []string{"jobs.>"}, WorkQueue: true}),
		bus.Stream(bus.StreamConfig{Name: "TASKS", Subjects: []string{"tasks.>"}, WorkQueue: true}),
		kernel.Service("load", func(b *bus.Bus) lifecycle.Service {
			return lifecycle.Worker(func(ctx context.Context) error {
				fmt.Println("up")
				subjects := []string{"orders.a", "orders.b", "aged.a", "aged.b", "jobs.print", "jobs.scan", "tasks.a"}
				for ; ctx.Err() == nil; time.Sleep(rand.N(400 * time.Millisecond)) {
					for range rand.N(20) {
						_ = b.Publish(ctx, subjects[rand.N(len(subjects))], nil)
					}
				}
				return nil
			})
		}, lifecycle.InPhase(lifecycle.Ingress)),
	}
	for name, subject := range subscriptions {
		options = append(options, bus.Subscription(name, subject, handler, brief, bus.Concurrency(2), bus.Retry(10, 200*time.Millisecond, 2*time.Second)))
	}
	return fx.Options(options...)
}

func TestSoakTakesNoKillForAPurge(t *testing.T) {
	if os.Getenv("KEELSON_SOAK") == "" {
		t.Skip("set KEELSON_SOAK=1, or run `make soak`")
	}
	for name, c := range map[string]struct{ servers, replicas int }{"embedded": {0, 1}, "one replica": {1, 1}, "two replicas": {1, 2}, "a cluster": {3, 2}} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			flags := []string{"--nats.store-dir", t.TempDir(), "--log.level", "warn", "--stop.drain-delay", "0s"}
			if c.servers == 1 {
				flags = append(flags, "--nats.url", natstest.Start(t).URL())
			} else if c.servers > 1 {
				flags = append(flags, "--nats.url", natstest.StartCluster(t, c.servers).URL(), "--nats.replicas", "3")
			}
			log, err := os.OpenFile(filepath.Join(t.TempDir(), "log"), os.O_CREATE|os.O_WRONLY|os.O_APPEND, 0o600)
			must(t, err)
			defer log.Close()
			replicas, ends := make([]*exec.Cmd, c.replicas), 0
			end := func(replica *exec.Cmd) {
				if replica != nil {
					must(t, replica.Process.Signal([]os.Signal{syscall.SIGKILL, syscall.SIGKILL, syscall.SIGTERM}[rand.N(3)]))
					_ = replica.Wait()
					ends++
				}
			}
			for began := time.Now(); time.Since(began) < 80*time.Second; time.Sleep(rand.N(time.Duration(1+rand.N(8)) * time.Second)) {
				i := rand.N(c.replicas)
				end(replicas[i])
				time.Sleep(time.Duration(rand.N(4)/3) * 3 * time.Second)
				replica, lines := spawnLogging(t, log, "failing", flags...)
				if replicas[i] = replica; !lines.Scan() {
					t.Error("a replica did not start")
				}
			}
			for _, replica := range replicas {
				end(replica)
			}
			logged, err := os.ReadFile(log.Name())
			must(t, err)
			for line := range strings.Lines(string(logged)) {
				if strings.Contains(line, "a purge or a limit") || strings.Contains(line, "has run out") || strings.Contains(line, "DATA RACE") {
					t.Error(line)
				}
			}
			t.Logf("%d kills and stops, and %d lines of warnings", ends, strings.Count(string(logged), "\n"))
		})
	}
}
