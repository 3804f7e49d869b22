//go:build unix

package fleet_test

import (
	"bufio"
	"context"
	"fmt"
	"os"
	"os/exec"
	"strconv"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/keelson/keelson/kernel"
	"github.com/keelson/keelson/lifecycle"
	"github.com/keelson/keelson/modules/fleet"
	"github.com/keelson/keelson/modules/internal/natstest"
)

// TestMain turns the test binary into a replica that reports its tenures on standard output.
func TestMain(m *testing.M) {
	if url := os.Getenv("FLEET_TEST_URL"); url != "" {
		kernel.Main("replica", replicaOptions(url, shortLease), fleet.Singleton("poller", lifecycle.Worker(func(ctx context.Context) error {
			fmt.Println("leads", fleet.Token(ctx))
			if os.Getenv("FLEET_TEST_IGNORE_CONTEXT") != "" {
				time.Sleep(time.Hour)
			}
			<-ctx.Done()
			fmt.Println("ended")
			return nil
		})))
	}
	m.Run()
}

type process struct {
	*exec.Cmd
	t     *testing.T
	lines *bufio.Scanner
	log   strings.Builder
}

func startProcess(t *testing.T, url string, env ...string) *process {
	ctx, cancel := context.WithTimeout(t.Context(), time.Minute)
	p := &process{Cmd: exec.CommandContext(ctx, os.Args[0]), t: t}
	p.Env, p.Stderr = append(os.Environ(), append(env, "FLEET_TEST_URL="+url, "GORACE=atexit_sleep_ms=0")...), &p.log
	out, err := p.StdoutPipe()
	must(t, err)
	p.lines = bufio.NewScanner(out)
	must(t, p.Start())
	t.Cleanup(func() {
		cancel()
		_ = p.Wait() // it has been killed, or waited for
	})
	return p
}

// expect reads the next line, and returns the number after its first word.
func (p *process) expect(word string) uint64 {
	p.t.Helper()
	p.lines.Scan()
	got, rest, _ := strings.Cut(p.lines.Text(), " ")
	if got != word {
		p.t.Fatalf("the replica said %q, not %q", p.lines.Text(), word)
	}
	n, _ := strconv.ParseUint(rest, 10, 64) // 0 for a line with no number
	return n
}

func TestAStandbyTakesOverAfterAKill(t *testing.T) {
	t.Parallel()
	url, l := natstest.Start(t).URL(), newLedger(t)
	p := startProcess(t, url)
	first := p.expect("leads")
	startReplica(t, url, longLease, l.poller("b")) // it times the holder by the holder's lease
	must(t, p.Process.Kill())
	if second := l.await("poller", "b"); second <= first {
		t.Errorf("the token went from %d to %d", first, second)
	}
}

func TestAPausedHolderEndsItsTenureWhenItResumesAndDisturbsNothing(t *testing.T) {
	t.Parallel()
	url, l := natstest.Start(t).URL(), newLedger(t)
	p := startProcess(t, url)
	first := p.expect("leads")
	b := startReplica(t, url, longLease, l.poller("b"))
	must(t, p.Process.Signal(syscall.SIGSTOP))
	second := l.await("poller", "b")
	must(t, p.Process.Signal(syscall.SIGCONT))
	p.expect("ended")

	awaitRow(b, "shop", "replicas: 2")
	if _, starts := l.state(); starts != 1 || second <= first || l.await("poller", "b") != second {
		t.Errorf("the new holder started %d times, with the token %d after %d", starts, second, first)
	}
	b.Stop()
	p.expect("leads")
}

func TestASingletonThatIgnoresTheLossOfItsLeaseEndsTheProgram(t *testing.T) {
	t.Parallel()
	filter := natstest.NewFilter(t, natstest.Start(t).URL())
	p := startProcess(t, filter.URL, "FLEET_TEST_IGNORE_CONTEXT=1")
	p.expect("leads")
	filter.Drop(isHeartbeat)
	_ = p.Wait() // the exit code is checked below
	if code := p.ProcessState.ExitCode(); code <= 0 || !strings.Contains(p.log.String(), "abandoned") {
		t.Errorf("it exited with %d:\n%s", code, &p.log)
	}
}
