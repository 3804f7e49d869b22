//go:build unix

package billing_test

import (
	"cmp"
	"context"
	"fmt"
	"math/rand/v2"
	"net/http"
	"os"
	"slices"
	"sync"
	"sync/atomic"
	"syscall"
	"testing"
	"time"
)

// TestSoak takes three APIs and two workers, under load, through kills, an outage of the database,
// one of the broker, and a password that is rotated in either order. KEELSON_SOAK_OUTAGE is the
// length of each outage.
func TestSoak(t *testing.T) {
	if os.Getenv("KEELSON_SOAK") != "1" {
		t.Skip("run by make soak")
	}
	outage, err := time.ParseDuration(cmp.Or(os.Getenv("KEELSON_SOAK_OUTAGE"), "2m"))
	must(t, err)
	s := newSite(t)
	s.startBroker()
	apis, workers := []*process{s.startAPI(), s.startAPI(), s.startAPI()}, []*process{s.startWorker(), s.startWorker()}
	all := slices.Concat(apis, workers)
	expectOf := func(processes []*process, path string, status int, text string) {
		for _, p := range processes {
			p.waitProbe(path, status, text)
		}
	}
	expectOf(all, "/ready", http.StatusOK, "")
	accepted, stopLoad := startLoad(t, apis)
	defer stopLoad()
	makesProgress := func() {
		booked := s.count("bookings")
		s.waitFor("more invoices are booked", func() bool { return s.count("bookings") > booked+10 })
	}
	killEach := func(processes []*process) {
		for _, p := range processes {
			time.Sleep(time.Second)
			p.end(syscall.SIGKILL)
			p.start()
			p.waitReady()
		}
	}

	t.Log("kills")
	killEach(slices.Concat(all, all))
	makesProgress()

	t.Log("an outage of the database")
	server.Stop()
	expectOf(all, "/ready", http.StatusServiceUnavailable, "postgres")
	time.Sleep(outage)
	expectOf(all, "/health", http.StatusOK, "")
	must(t, server.Start())
	s.admin.Reset()
	expectOf(all, "/ready", http.StatusOK, "")
	makesProgress()

	t.Log("an outage of the broker, in which the APIs also start")
	s.stopBroker()
	before := accepted.Load()
	killEach(apis)
	time.Sleep(outage)
	expectOf(apis, "/ready", http.StatusOK, "the relay is paused")
	expectOf(workers, "/health", http.StatusOK, "")
	equal(t, accepted.Load() > before+10, true)
	s.startBroker()
	expectOf(all, "/ready", http.StatusOK, "")
	makesProgress()

	endSessions := "SELECT pg_terminate_backend(pid) FROM pg_stat_activity WHERE usename = '" + s.user + "'"
	t.Log("a password that changes in the file first")
	s.writePassword("second")
	expectOf(all, "/ready", http.StatusOK, "password authentication failed")
	s.execute("ALTER USER " + s.user + " PASSWORD 'second'")
	s.execute(endSessions)
	expectOf(all, "/ready", http.StatusOK, `{"status":"ok"}`)
	makesProgress()

	t.Log("a password that changes in the database first")
	s.execute("ALTER USER " + s.user + " PASSWORD 'third'")
	s.execute(endSessions)
	expectOf(all, "/ready", http.StatusServiceUnavailable, "password authentication failed")
	s.writePassword("third")
	expectOf(all, "/ready", http.StatusOK, "")
	makesProgress()
	killEach(workers)

	stopLoad()
	total := int(accepted.Load())
	equal(t, s.count("invoices"), total)
	s.waitFor("every invoice is reminded", func() bool { return s.count("invoices WHERE state <> 'reminded'")+s.count("keelson_outbox") == 0 })
	expectOf(all, "/ready", http.StatusOK, `{"status":"ok"}`) // so there is no dead letter, and nothing set aside
	for _, p := range all {
		p.end(syscall.SIGTERM)
	}
	for _, table := range []string{"bookings", "reminders"} {
		equal(t, s.count(table), total)
		equal(t, s.count("(SELECT DISTINCT invoice FROM "+table+") AS each"), total)
	}
	checkOrder(t, s.peers.ledger.Calls(), total)
	checkOrder(t, s.peers.webhook.Calls(), total)
	t.Logf("each of %d invoices has one booking and one reminder", total)
}

// startLoad has eight customers each issue invoices one after another, at any API, repeating
// each until it is accepted. stop lets them finish the one that they have begun.
func startLoad(t *testing.T, apis []*process) (accepted *atomic.Int64, stop func()) {
	accepted = new(atomic.Int64)
	ctx, cancel := context.WithCancel(t.Context())
	var customers sync.WaitGroup
	for c := range 8 {
		customers.Go(func() {
			random, customer := rand.New(rand.NewPCG(1, uint64(c))), fmt.Sprint("customer-", c)
			for n := 0; !t.Failed(); time.Sleep(400 * time.Millisecond) {
				url := fmt.Sprintf("%s/v1/invoices/%s-%06d", apis[random.IntN(len(apis))].http, customer, n)
				status, _, reply, err := send("PUT", url, invoiceJSON(customer, 100))
				switch {
				case err != nil, status == http.StatusServiceUnavailable:
				case status != http.StatusOK:
					t.Errorf("%s: %d %s", url, status, reply)
				default:
					n++
					accepted.Add(1)
					if ctx.Err() != nil {
						return
					}
				}
			}
		})
	}
	return accepted, func() {
		cancel()
		customers.Wait()
	}
}
