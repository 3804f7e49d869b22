package main

import (
	"bytes"
	"context"
	"encoding/json"
	"fmt"
	"net/http"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"sync"
	"sync/atomic"
	"syscall"
	"testing"
	"time"

	"github.com/keelson/keelson/examples/orders/orderspb"
	"github.com/keelson/keelson/kernel"
	"github.com/keelson/keelson/lifecycle"
)

// startStrictLoad places orders over REST and gRPC. It sends each once, and fails the test if
// any is not acknowledged.
func startStrictLoad(t *testing.T, c *client) (placed *atomic.Int64, stop func()) {
	var stopping atomic.Bool
	var workers sync.WaitGroup
	placed = new(atomic.Int64)
	place := func(id string, overREST bool) error {
		ctx, cancel := context.WithTimeout(context.Background(), time.Minute)
		defer cancel()
		if !overREST {
			_, err := c.grpc.PlaceOrder(ctx, &orderspb.PlaceOrderRequest{Tenant: "acme", Id: id, Item: id})
			return err
		}
		code, body := c.do(ctx, http.MethodPost, c.httpAddr+"/v1/tenants/acme/orders", fmt.Sprintf(`{"id":%q,"item":%[1]q}`, id))
		if code != http.StatusOK {
			return fmt.Errorf("status %d: %s", code, body)
		}
		return nil
	}
	for w := range 4 {
		workers.Go(func() {
			for n := 0; !stopping.Load(); n++ {
				if err := place(fmt.Sprint(w, "-", n), w%2 == 0); err != nil {
					t.Errorf("order %d of worker %d: %v", n, w, err)
					return
				}
				placed.Add(1)
			}
		})
	}
	stop = func() {
		stopping.Store(true)
		workers.Wait()
	}
	t.Cleanup(stop)
	return placed, stop
}

func TestAnInvalidFileDoesNotFailTheHealthCheck(t *testing.T) {
	t.Parallel()
	p := newProcess(t, "orders", "--config", "orders.yaml")
	path := filepath.Join(p.dir, "orders.yaml")
	must(t, os.WriteFile(path, []byte("log.level: info\n"), 0o600))
	p.start()
	p.awaitReady()
	must(t, os.WriteFile(path, []byte("log.level: [info\n"), 0o600))
	eventually(t, "the file is refused", func() bool { return bytes.Contains(p.output("stderr"), []byte("was refused")) })

	for args, want := range map[string]int{"probe ready": 0, "status": 0, "--check": 2, "--log.level=loud probe ready": 2} {
		cmd := exec.Command(p.cmd.Path, append(strings.Fields(args), p.args...)...)
		cmd.Dir, cmd.Env = p.dir, p.cmd.Env
		out, _ := cmd.CombinedOutput()
		if code := cmd.ProcessState.ExitCode(); code != want || !bytes.Contains(out, []byte("orders.yaml")) {
			t.Errorf("%s: exit code %d, want %d and the file's mistake:\n%s", args, code, want, out)
		}
	}
}

func TestAHundredReloadsOfTheServersLimitsFailNoRequest(t *testing.T) {
	t.Parallel()
	const reloads = 100
	p := newProcess(t, "orders", "--config", "orders.yaml")
	write := func(n int) {
		path := filepath.Join(p.dir, "orders.yaml")
		text := fmt.Sprintf("http: {max-request-size: %d}\ngrpc: {max-streams: %d}\n", 1<<20+n, 1000+n)
		must(t, os.WriteFile(path+".new", []byte(text), 0o600))
		must(t, os.Rename(path+".new", path))
	}
	var status struct {
		Reload    kernel.ReloadStatus
		Lifecycle lifecycle.Status
	}
	readStatus := func() {
		_, body := p.do(t.Context(), http.MethodGet, p.opsAddr+"/status", "")
		must(t, json.Unmarshal([]byte(body), &status))
	}
	write(0)
	p.start()
	p.awaitReady()
	p.want(200, "PUT acme", "")
	placed, stopLoad := startStrictLoad(t, p.client)

	for n := 1; n <= reloads; n++ {
		before := placed.Load()
		write(n)
		must(t, p.cmd.Process.Signal(syscall.SIGHUP))
		eventually(t, fmt.Sprint("reload ", n, " is in force"), func() bool {
			if !p.passes("/ready") {
				t.Fatalf("reload %d made the program unready", n)
			}
			readStatus()
			changes := status.Reload.Changes
			return len(changes) > 0 && changes[0].To == fmt.Sprint(1000+n) && placed.Load() > before
		})
	}
	stopLoad()
	if status.Reload.Refused > 0 {
		t.Errorf("%d reloads were refused", status.Reload.Refused)
	}
	restarts := map[string]int{"http": reloads, "grpc": reloads}
	for _, s := range status.Lifecycle.Services {
		if s.Restarts != restarts[s.Name] {
			t.Errorf("%s restarted %d times, want %d", s.Name, s.Restarts, restarts[s.Name])
		}
	}
	t.Logf("%d orders were placed", placed.Load())
}
