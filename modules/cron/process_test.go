//go:build unix

package cron_test

import (
	"bufio"
	"context"
	"fmt"
	"os"
	"os/exec"
	"syscall"
	"testing"
	"time"

	"github.com/keelson/keelson/kernel"
	"github.com/keelson/keelson/modules/cron"
	"github.com/keelson/keelson/modules/fleet/lease"
	"github.com/keelson/keelson/modules/internal/natstest"
)

// TestMain turns the test binary into a replica whose job prints its slot and then why its context has ended.
func TestMain(m *testing.M) {
	if url := os.Getenv("CRON_TEST_URL"); url != "" {
		kernel.Main("replica", replicaOptions(url), kernel.Set("cron.lease", shortLease), cron.Job("report", "@every 1s", func(ctx context.Context, slot time.Time) error {
			fmt.Println(slot.Unix())
			<-ctx.Done()
			fmt.Println(context.Cause(ctx))
			return ctx.Err()
		}))
	}
	m.Run()
}

// startRunner starts that replica, and returns once it runs a slot. next reads its next line.
func startRunner(t *testing.T, url string) (runner *os.Process, slot string, next func() string) {
	ctx, cancel := context.WithTimeout(t.Context(), time.Minute)
	cmd := exec.CommandContext(ctx, os.Args[0])
	cmd.Env = append(os.Environ(), "CRON_TEST_URL="+url)
	out, err := cmd.StdoutPipe()
	must(t, err)
	must(t, cmd.Start())
	t.Cleanup(func() {
		cancel()
		_ = cmd.Wait() // it was killed
	})
	lines := bufio.NewScanner(out)
	next = func() string {
		lines.Scan()
		return lines.Text()
	}
	return cmd.Process, next(), next
}

func TestTheSlotOfAKilledRunnerRunsAgain(t *testing.T) {
	t.Parallel()
	url, all := natstest.Start(t).URL(), &runs{}
	runner, slot, _ := startRunner(t, url)
	r := startLeased(t, url, shortLease, "@every 1s", all.record)
	must(t, runner.Kill())
	if again := all.await(t, 1)[0]; fmt.Sprint(again.Unix()) != slot || !r.readiness().Passes() {
		t.Errorf("after %s came %d; readiness: %v", slot, again.Unix(), r.readiness())
	}
}

func TestAPausedRunEndsWhenItsProcessResumes(t *testing.T) {
	t.Parallel()
	url, all := natstest.Start(t).URL(), &runs{}
	runner, slot, next := startRunner(t, url)
	startLeased(t, url, shortLease, "@every 1s", all.record)
	must(t, runner.Signal(syscall.SIGSTOP))
	again := all.await(t, 1)[0]
	must(t, runner.Signal(syscall.SIGCONT))
	if cause := next(); cause != lease.ErrLost.Error() || fmt.Sprint(again.Unix()) != slot {
		t.Errorf("the run of %s ended with %q, and the other replica ran %d", slot, cause, again.Unix())
	}
}
