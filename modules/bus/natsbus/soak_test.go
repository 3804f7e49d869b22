//go:build unix

package natsbus_test

import (
	"bufio"
	"context"
	"fmt"
	"math/rand/v2"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"sync"
	"syscall"
	"testing"
	"time"

	"github.com/nats-io/nats.go/jetstream"

	"github.com/keelson/keelson/kernel"
	"github.com/keelson/keelson/lifecycle"
	"github.com/keelson/keelson/modules/bus"
	"github.com/keelson/keelson/modules/internal/natstest"
)

// The two versions differ in every way that they share through the broker:
//
//	subscription   old                              new
//	w              orders.created                   orders.*, another AckWait
//	ledger         ledger, InOrder                  ledger, Concurrency(4)
//	printer        jobs.print (a work queue)        jobs.*
//	stream ORDERS  MaxAge of an hour                none
const (
	oldVersion = "old"
	newVersion = "new"

	soakReplicaVariable = "NATSBUS_SOAK_REPLICA"
	soakRollouts        = 3
)

// TestReplicaForTheLongTest is the program that the soak starts, stops and kills. Its handlers
// append to a file that all replicas share, which therefore has the order of their calls.
func TestReplicaForTheLongTest(t *testing.T) {
	arguments := strings.SplitN(os.Getenv(soakReplicaVariable), " ", 3)
	if len(arguments) != 3 {
		t.Skip("it runs only as a process of the soak")
	}
	version, url := arguments[0], arguments[1]
	journal, err := os.OpenFile(arguments[2], os.O_WRONLY|os.O_APPEND, 0)
	must(t, err)
	handler := bus.HandlerFunc(func(_ context.Context, m bus.Message) error {
		_, err := fmt.Fprintln(journal, version, m.Subject, m.ID)
		return err
	})
	stream := bus.StreamConfig{Name: "ORDERS", Subjects: []string{"orders.>", "ledger"}}
	if version == oldVersion {
		stream.MaxAge = time.Hour
	}
	p := start(t, on(url), kernel.Set("nats.replicas", 3), bus.Stream(stream),
		bus.Stream(bus.StreamConfig{Name: "JOBS", Subjects: []string{"jobs.>"}, WorkQueue: true}))
	const ackWait = 3 * time.Second
	if version == oldVersion {
		must(t, p.Subscribe(t.Context(), "w", "orders.created", handler, bus.AckWait(ackWait)))
		must(t, p.Subscribe(t.Context(), "ledger", "ledger", handler, bus.AckWait(ackWait), bus.InOrder()))
		must(t, p.Subscribe(t.Context(), "printer", "jobs.print", handler, bus.AckWait(ackWait)))
	} else {
		must(t, p.Subscribe(t.Context(), "w", "orders.*", handler, bus.AckWait(2*ackWait)))
		must(t, p.Subscribe(t.Context(), "ledger", "ledger", handler, bus.AckWait(ackWait), bus.Concurrency(4)))
		must(t, p.Subscribe(t.Context(), "printer", "jobs.*", handler, bus.AckWait(ackWait)))
	}
	fmt.Println("up")
	_, _ = os.Stdin.Read(make([]byte, 1)) // it returns when the soak closes the pipe, or dies
}

// rollingFleet is three replicas on a cluster, and publishers that never wait for them.
type rollingFleet struct {
	t        *testing.T
	random   *rand.Rand
	url      string
	journal  string
	js       jetstream.JetStream
	replicas [3]*soakReplica
	kills    int

	mu     sync.Mutex          // guards stored
	stored map[string][]string // the ids that were acknowledged, by subject
}

type soakReplica struct {
	stop func(kill bool)
}

func TestSoakRollsBetweenTwoVersions(t *testing.T) {
	if os.Getenv("KEELSON_SOAK") == "" {
		t.Skip("set KEELSON_SOAK=1, or run `make soak`")
	}
	f := &rollingFleet{
		t: t, random: rand.New(rand.NewPCG(1, 11)), url: natstest.StartCluster(t, 3).URL(),
		journal: filepath.Join(t.TempDir(), "journal"), stored: map[string][]string{},
	}
	must(t, os.WriteFile(f.journal, nil, 0o600))
	_, f.js = natstest.Connect(t, f.url)
	for i := range f.replicas {
		f.replicas[i] = f.startReplica(oldVersion)
	}
	// A work queue keeps what nobody subscribes to, so both its subjects are published throughout.
	always := []func(){f.publish("orders.created"), f.publish("jobs.print"), f.publish("jobs.scan")}
	// In the other stream, a subject is due only while a version that has it is live. So is the order.
	only := map[string]string{oldVersion: "ledger", newVersion: "orders.cancelled"}
	from, to := oldVersion, newVersion
	stopLeaving := f.publish(only[from])
	for range soakRollouts {
		f.replace(0, to)
		stopArriving := f.publish(only[to])
		f.replace(1, to)
		f.replace(0, to) // each version also restarts beside the other
		f.replace(2, from)
		stopLeaving()
		f.awaitHandled(only[from])
		f.replace(2, to)
		f.awaitConvergence(to)
		from, to, stopLeaving = to, from, stopArriving
	}
	stopLeaving()
	for _, stop := range always {
		stop()
	}
	total := 0
	for subject, ids := range f.stored {
		f.awaitHandled(subject)
		total += len(ids)
	}
	calls := f.checkJournal()
	t.Logf("%d rollouts and %d kills: all %d messages were handled, in %d calls", soakRollouts, f.kills, total, calls)
}

func (f *rollingFleet) startReplica(version string) *soakReplica {
	t := f.t
	cmd := exec.Command(os.Args[0], "-test.run=^TestReplicaForTheLongTest$") //nolint:gosec,noctx // it is this test binary, and Cleanup ends it
	cmd.Env = append(os.Environ(), soakReplicaVariable+"="+version+" "+f.url+" "+f.journal)
	cmd.Stderr = os.Stderr
	input, err := cmd.StdinPipe()
	must(t, err)
	output, err := cmd.StdoutPipe()
	must(t, err)
	must(t, cmd.Start())
	var once sync.Once
	r := &soakReplica{stop: func(kill bool) {
		once.Do(func() {
			if kill {
				must(t, cmd.Process.Signal(syscall.SIGKILL))
			}
			must(t, input.Close())
			if err := cmd.Wait(); err != nil && !kill {
				t.Errorf("a replica of the %s version did not stop cleanly: %v", version, err)
			}
		})
	}}
	t.Cleanup(func() { r.stop(true) })
	var said []string
	for lines := bufio.NewScanner(output); lines.Scan(); said = append(said, lines.Text()) {
		if lines.Text() == "up" {
			return r
		}
	}
	t.Fatalf("a replica of the %s version did not start:\n%s", version, strings.Join(said, "\n"))
	return nil
}

// replace stops or kills a replica, and starts another in its place.
func (f *rollingFleet) replace(i int, version string) {
	time.Sleep(time.Duration(f.random.Int64N(int64(3 * time.Second))))
	kill := f.random.IntN(2) == 0
	if kill {
		f.kills++
	}
	f.replicas[i].stop(kill)
	f.replicas[i] = f.startReplica(version)
}

// publish sends about 10 messages a second to a subject, one after another, until stop is called.
func (f *rollingFleet) publish(subject string) (stop func()) {
	ctx, cancel := context.WithCancel(f.t.Context())
	var publisher sync.WaitGroup
	publisher.Go(func() {
		for ; ctx.Err() == nil; time.Sleep(100 * time.Millisecond) {
			f.mu.Lock()
			id := fmt.Sprintf("%s-%08d", subject, len(f.stored[subject]))
			f.mu.Unlock()
			if _, err := f.js.Publish(f.t.Context(), subject, nil, jetstream.WithMsgID(id)); err == nil {
				f.mu.Lock()
				f.stored[subject] = append(f.stored[subject], id)
				f.mu.Unlock()
			}
		}
	})
	f.t.Cleanup(publisher.Wait)
	return func() {
		cancel()
		publisher.Wait()
	}
}

// calls returns the journal's lines, each as its version, subject and id.
func (f *rollingFleet) calls() (all [][]string) {
	text, err := os.ReadFile(f.journal)
	must(f.t, err)
	for line := range strings.Lines(string(text)) {
		if strings.HasSuffix(line, "\n") {
			all = append(all, strings.Fields(line))
		}
	}
	return all
}

func (f *rollingFleet) awaitHandled(subject string) {
	f.mu.Lock()
	missing := slices.Clone(f.stored[subject])
	f.mu.Unlock()
	for deadline := time.Now().Add(patience); len(missing) > 0; time.Sleep(200 * time.Millisecond) {
		if time.Now().After(deadline) {
			f.t.Fatalf("%d acknowledged messages were never handled, from %s to %s", len(missing), missing[0], missing[len(missing)-1])
		}
		handled := map[string]bool{}
		for _, call := range f.calls() {
			handled[call[2]] = true
		}
		before := len(missing)
		missing = slices.DeleteFunc(missing, func(id string) bool { return handled[id] })
		if len(missing) < before {
			deadline = time.Now().Add(patience)
		}
	}
}

func (f *rollingFleet) awaitConvergence(version string) {
	t, began := f.t, time.Now()
	w, ledger, maxAge := "orders.created inOrder=false 3s", "ledger inOrder=true 3s", time.Hour
	if version == newVersion {
		w, ledger, maxAge = "orders.* inOrder=false 6s", "ledger inOrder=false 3s", 0
	}
	awaitSettings(t, f.js, "w", w)
	awaitSettings(t, f.js, "ledger", ledger)
	natstest.Eventually(t, "MaxAge to converge", func() bool { return streamConfig(t, f.js).MaxAge == maxAge })
	t.Logf("the settings were the %s version's %v after the other had gone", version, time.Since(began).Round(time.Second))
}

// checkJournal fails if a handler got a subject that is not its own, or the ledger went
// backward. It returns the number of calls.
func (f *rollingFleet) checkJournal() int {
	calls, lastEntry := f.calls(), ""
	for _, call := range calls {
		version, subject, id := call[0], call[1], call[2]
		if version == oldVersion && (subject == "orders.cancelled" || subject == "jobs.scan") {
			f.t.Fatalf("the old version handled %s", id)
		}
		if subject == "ledger" {
			if id < lastEntry {
				f.t.Fatalf("%s was handled after %s", id, lastEntry)
			}
			lastEntry = id
		}
	}
	return len(calls)
}

// The plain subscriptions have such long names that they do not fit in an announcement.
func TestSoakChangesManySubscriptionsAtOnce(t *testing.T) {
	if os.Getenv("KEELSON_SOAK") == "" {
		t.Skip("set KEELSON_SOAK=1, or run `make soak`")
	}
	for name, c := range map[string]struct{ members, plain int }{"a set": {members: 2000}, "plain": {plain: 400}} {
		t.Run(name, func(t *testing.T) {
			broker := natstest.Start(t)
			_, js := natstest.Connect(t, broker.URL())
			replica := func(opts ...bus.Option) *program {
				p, began := start(t, on(broker.URL()), orders), time.Now()
				var keys []string
				for i := range c.members {
					keys = append(keys, fmt.Sprint(i))
				}
				must(t, p.Set("tenant", func(key string) (string, bus.Handler) { return "orders." + key, bus.Reply(nil) }, opts...).Sync(t.Context(), keys))
				for _, key := range keys {
					p.awaitState("tenant/"+key, lifecycle.Up)
				}
				for i := range c.plain {
					must(t, p.Subscribe(t.Context(), fmt.Sprintf("%0250d", i), "orders.plain", bus.Reply(nil), opts...))
				}
				t.Logf("%d subscriptions opened in %v", c.members+c.plain, time.Since(began).Round(100*time.Millisecond))
				return p
			}
			inOrder := func() (n int) {
				stream, err := js.Stream(t.Context(), "ORDERS")
				must(t, err)
				consumers := stream.ListConsumers(t.Context())
				for info := range consumers.Info() {
					if info.Config.MaxAckPending == 1 {
						n++
					}
				}
				must(t, consumers.Err())
				return n
			}
			replica()
			ordered := replica(bus.InOrder())
			replica()
			time.Sleep(20 * time.Second) // longer than it takes to drop what nobody claims
			if n := inOrder(); n != c.members+c.plain {
				t.Fatalf("only %d are in order beside a replica that asks for it", n)
			}
			ordered.app.RequireStop()
			began := time.Now()
			for inOrder() > 0 {
				if time.Since(began) > 3*patience {
					t.Fatalf("%d are still in order", inOrder())
				}
				time.Sleep(2 * time.Second)
			}
			t.Logf("all had converged %v after that replica stopped", time.Since(began).Round(time.Second))
		})
	}
}
