package cron_test

import (
	"bufio"
	"context"
	"fmt"
	"os"
	"os/exec"
	"testing"
	"time"

	"github.com/keelson/keelson/kernel"
	"github.com/keelson/keelson/modules/cron"
	"github.com/keelson/keelson/modules/internal/natstest"
	"github.com/keelson/keelson/probes"
)

// TestMain turns the test binary into a replica whose job prints its slot and never finishes.
func TestMain(m *testing.M) {
	if url := os.Getenv("CRON_TEST_URL"); url != "" {
		kernel.Main("replica", replicaOptions(url), cron.Job("report", "@every 1s", func(ctx context.Context, slot time.Time) error {
			fmt.Println(slot.Unix())
			<-ctx.Done()
			return ctx.Err()
		}))
	}
	m.Run()
}

func TestTheSlotOfAKilledRunnerRunsAgain(t *testing.T) {
	t.Parallel()
	url, all := natstest.Start(t).URL(), &runs{}
	runner := exec.CommandContext(t.Context(), os.Args[0])
	runner.Env = append(os.Environ(), "CRON_TEST_URL="+url)
	out, err := runner.StdoutPipe()
	must(t, err)
	must(t, runner.Start())
	slot, err := bufio.NewReader(out).ReadString('\n')
	must(t, err)

	r := startReplica(t, url, "@every 1s", all.record)
	must(t, runner.Process.Kill())
	_ = runner.Wait() // it was killed
	if again := all.await(t, 1)[0]; fmt.Sprintln(again.Unix()) != slot || !r.readiness().Passes() {
		t.Errorf("after %s came %d; readiness: %v", slot, again.Unix(), r.readiness())
	}
}

func TestALongRunIsNotTakenForAStuckOne(t *testing.T) {
	t.Parallel()
	url, all := natstest.Start(t).URL(), &runs{}
	var r *replica
	r = startReplica(t, url, "@yearly", func(ctx context.Context, slot time.Time) error {
		time.Sleep(12 * time.Second) // longer than a slot stays with a replica that says nothing
		if report := r.readiness(); report.Status != probes.OK {
			t.Errorf("readiness: %v", report)
		}
		return all.record(ctx, slot)
	})
	must(t, r.scheduler.Fire(t.Context(), "report", time.Time{}))
	all.await(t, 1)
}
