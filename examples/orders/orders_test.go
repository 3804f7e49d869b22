package main

import (
	"context"
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/nats-io/nats.go/jetstream"
	"go.uber.org/fx"
	"go.uber.org/fx/fxtest"
	"go.uber.org/zap"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/keelson/keelson/examples/orders/orderspb"
	"github.com/keelson/keelson/kernel"
	"github.com/keelson/keelson/lifecycle"
	"github.com/keelson/keelson/modules/bus"
	"github.com/keelson/keelson/modules/natsclient"
)

// replica is the program in the test's own process.
type replica struct {
	*client
	app        *fxtest.App
	controller *lifecycle.Controller
	bus        *bus.Bus
	nats       *natsclient.Client
}

func start(t *testing.T, more ...fx.Option) *replica {
	t.Helper()
	r := &replica{client: newClient(t)}
	r.app = fxtest.New(t, kernel.Module, options,
		kernel.Set("http.listen", r.httpAddr), kernel.Set("grpc.listen", r.grpcAddr), kernel.Set("ops.listen", r.opsAddr),
		kernel.Set("nats.store-dir", t.TempDir()), fx.Options(more...),
		fx.NopLogger, fx.Supply(zap.NewNop()), fx.StartTimeout(time.Minute), fx.Populate(&r.controller, &r.bus, &r.nats))
	r.app.RequireStart()
	t.Cleanup(r.app.RequireStop)
	return r
}

func (r *replica) stream(name string) (js jetstream.JetStream, info *jetstream.StreamInfo) {
	r.t.Helper()
	must(r.t, r.nats.WaitConnected(r.t.Context()))
	js = r.nats.State().Conn.JetStream
	stream, err := js.Stream(r.t.Context(), name)
	must(r.t, err)
	return js, stream.CachedInfo()
}

// forgetIDsQuickly makes a repeat "much later" after a tenth of a second.
func (r *replica) forgetIDsQuickly() {
	for _, name := range []string{placedStream.Name, fulfilledStream.Name} {
		js, info := r.stream(name)
		info.Config.Duplicates = 100 * time.Millisecond
		_, err := js.UpdateStream(r.t.Context(), info.Config)
		must(r.t, err)
	}
}

func TestAnOrderIsPlacedFulfilledAndWatched(t *testing.T) {
	t.Parallel()
	r := start(t)
	r.want(200, "PUT acme", "")
	r.want(200, "PUT acme", "")
	r.want(200, "PUT other", "")
	r.place("acme", "before", "anvil")
	r.awaitFulfilled("acme", "before")

	next := r.watch("acme")
	r.place("other", "1", "rocket")
	r.awaitFulfilled("other", "1")
	item := "<b>\"fine\" anvil</b>\r\nPUB x 0 ✓"
	r.place("acme", "1", item)
	want := order{"acme", "1", item, "FULFILLED"}
	if got, _ := next(); got != want {
		t.Errorf("watched %v", got)
	}
	if got := r.want(200, "GET acme/orders/1", ""); got != want {
		t.Errorf("got %v", got)
	}
}

func TestBadRequestsAreRefusedAndStoreNothing(t *testing.T) {
	t.Parallel()
	r := start(t)
	r.want(200, "PUT acme", "")
	const good = `{"id":"1","item":"anvil"}`
	for _, request := range []string{"POST nobody/orders", "GET nobody/orders/1", "GET nobody/watch", "DELETE nobody", "GET acme/orders/1"} {
		r.want(404, request, good)
	}
	for _, name := range []string{"a.b", "*", "%3E", "a%20b", "a%0D%0Ab", "%C3%A9", strings.Repeat("a", 65)} {
		for _, request := range []string{"PUT %s", "DELETE %s", "POST %s/orders", "GET %s/watch", "GET acme/orders/%s"} {
			r.want(400, fmt.Sprintf(request, name), good)
		}
	}
	for _, body := range []string{
		``, `{`, `[]`, `{"id":1,"item":"x"}`, `{"id":"1"}`, `{"item":"x"}`, `{"id":"a.b","item":"x"}`, `{"id":">","item":"x"}`,
		`{"id":"1\n","item":"x"}`, `{"id":"1","item":"` + strings.Repeat("x", maxItem+1) + `"}`,
	} {
		r.want(400, "POST acme/orders", body)
	}
	if _, info := r.stream(placedStream.Name); info.State.Msgs != 0 {
		t.Errorf("%d orders are stored", info.State.Msgs)
	}
}

func TestTheSameIDIsOneOrderHoweverMuchLater(t *testing.T) {
	t.Parallel()
	r := start(t)
	r.want(200, "PUT acme", "")
	r.forgetIDsQuickly()

	items := make([]string, 20)
	var racers sync.WaitGroup
	for i := range items {
		racers.Go(func() {
			o, err := r.grpc.PlaceOrder(t.Context(), &orderspb.PlaceOrderRequest{Tenant: "acme", Id: "1", Item: fmt.Sprint("item", i)})
			items[i] = o.GetItem()
			if err != nil {
				t.Error(err)
			}
		})
	}
	racers.Wait()
	want := r.awaitFulfilled("acme", "1")
	for _, item := range items {
		if item != want.Item {
			t.Errorf("a caller was told %q, and the order is for %q", item, want.Item)
		}
	}

	_, before := r.stream(fulfilledStream.Name)
	time.Sleep(300 * time.Millisecond) // outlasts the window
	if got := r.place("acme", "1", "something else"); got != want {
		t.Fatalf("a repeat got %v, not %v", got, want)
	}
	if _, info := r.stream(placedStream.Name); info.State.Msgs != 1 {
		t.Errorf("%d orders are stored", info.State.Msgs)
	}
	// An earlier release stored such a repeat.
	must(t, r.bus.Publish(t.Context(), placed("acme", "1"), []byte("something else")))
	eventually(t, "the repeat has been handled", func() bool {
		s, _ := r.bus.StatusOf("fulfil/acme")
		return s.Handled >= 2
	})
	if _, after := r.stream(fulfilledStream.Name); after.State.Msgs != before.State.Msgs {
		t.Errorf("%d fulfilments became %d", before.State.Msgs, after.State.Msgs)
	}
}

func TestATenantThatIsAddedAgainResumes(t *testing.T) {
	t.Parallel()
	r := start(t)
	r.want(200, "PUT acme", "")
	r.place("acme", "1", "anvil")
	r.awaitFulfilled("acme", "1")
	r.want(200, "DELETE acme", "")
	if r.subscribed("acme") {
		t.Error("still subscribed")
	}
	r.want(404, "POST acme/orders", `{"id":"2","item":"anvil"}`)
	// This is what an order that raced the DELETE leaves.
	must(t, r.bus.Publish(t.Context(), placed("acme", "2"), []byte("anvil")))

	r.want(200, "PUT acme", "")
	r.awaitFulfilled("acme", "2")
	eventually(t, "only the waiting order has been handled", func() bool {
		s, _ := r.bus.StatusOf("fulfil/acme")
		return s.Handled == 1 && s.Lag == 0
	})
}

// A replica of the first release writes only the stream.
func TestTenantsThatAnOlderReplicaChangesAreFollowed(t *testing.T) {
	t.Parallel()
	r := start(t)
	must(t, r.bus.Publish(t.Context(), tenantSubject("acme"), []byte(added)))
	r.place("acme", "1", "anvil")
	r.awaitFulfilled("acme", "1")
	must(t, r.bus.Publish(t.Context(), tenantSubject("acme"), []byte(removed)))
	eventually(t, "its subscription is gone", func() bool { return !r.subscribed("acme") })
	r.want(404, "GET acme/orders/1", "")
}

func TestTenantsAndOrdersOutliveTheProgram(t *testing.T) {
	t.Parallel()
	store := kernel.Set("nats.store-dir", t.TempDir())
	r := start(t, store)
	r.want(200, "PUT acme", "")
	for _, request := range []string{"PUT gone", "DELETE acme", "DELETE gone", "PUT acme"} {
		r.want(200, request, "")
	}
	r.place("acme", "1", "anvil")
	r.app.RequireStop()

	r = start(t, store)
	if !r.subscribed("acme") || r.subscribed("gone") {
		t.Errorf("subscriptions: %v", r.bus.Status())
	}
	r.awaitFulfilled("acme", "1")
}

func TestItWorksAfterARestartOfEachService(t *testing.T) {
	t.Parallel()
	r := start(t)
	for _, name := range []string{"natsserver", "nats", "bus", "fleet", "tenants", "grpc", "http"} {
		before := r.nats.State()
		must(t, r.controller.Restart(t.Context(), name))
		if strings.HasPrefix(name, "nats") {
			<-before.Changed()
		}
		r.rest.CloseIdleConnections()
		r.want(200, "PUT "+name, "")
		for _, tenant := range []string{"natsserver", name} {
			r.place(tenant, name, "anvil")
			r.awaitFulfilled(tenant, name)
		}
	}
}

func TestEveryReplicaFollowsTheTenants(t *testing.T) {
	t.Parallel()
	_, url := startBrokers(t)
	cluster := fx.Options(kernel.Set("nats.url", url), kernel.Set("nats.replicas", 3))
	a, b := start(t, cluster), start(t, cluster)
	for i := range 3 {
		tenant := fmt.Sprint("t", i)
		a.want(200, "PUT "+tenant, "")
		next := a.watch(tenant)
		b.place(tenant, "1", "anvil")
		if got, _ := next(); got.ID != "1" {
			t.Errorf("watched %v", got)
		}
	}
	a.want(200, "DELETE t0", "")
	b.want(404, "POST t0/orders", `{"id":"2","item":"anvil"}`)
	eventually(t, "the other replica has followed", func() bool { return b.subscribed("t2") && !b.subscribed("t0") })

	a.app.RequireStop()
	b.place("t1", "2", "anvil")
	b.awaitFulfilled("t1", "2")
	if _, info := b.stream(placedStream.Name); info.Config.Replicas != 3 {
		t.Errorf("%d replicas", info.Config.Replicas)
	}
}

func TestAWatchMissesNothingAndEndsOnDrain(t *testing.T) {
	t.Parallel()
	r := start(t)
	r.want(200, "PUT acme", "")
	next := r.watch("acme")
	stream, err := r.grpc.Watch(t.Context(), &orderspb.Tenant{Tenant: "acme"})
	must(t, err)
	_, err = stream.Header()
	must(t, err)

	l := startLoad(t, "w", 32, []string{"acme"}, r.client)
	eventually(t, "there are orders", func() bool { return l.count() > 200 })
	l.stop()
	unseen, seen := map[string]bool{}, map[string]bool{}
	for _, o := range l.acked {
		unseen[o.ID] = true
	}
	for len(unseen) > 0 {
		overREST, _ := next()
		overGRPC, err := stream.Recv()
		if err != nil || overREST.ID != overGRPC.Id || seen[overREST.ID] {
			t.Fatalf("REST gave %v, and gRPC %v, %v", overREST, overGRPC, err)
		}
		seen[overREST.ID] = true
		delete(unseen, overREST.ID)
	}

	r.app.RequireStop()
	for more := true; more; {
		_, more = next()
	}
	for err == nil {
		_, err = stream.Recv()
	}
	if status.Code(err) != codes.Unavailable {
		t.Errorf("the gRPC stream ended with %v", err)
	}
}

func TestAWatchEndsWhenItsTenantIsDeleted(t *testing.T) {
	t.Parallel()
	r := start(t)
	r.want(200, "PUT acme", "")
	r.want(200, "PUT other", "")
	next := r.watch("other")
	stream, err := r.grpc.Watch(t.Context(), &orderspb.Tenant{Tenant: "acme"})
	must(t, err)
	_, err = stream.Header()
	must(t, err)

	r.want(200, "DELETE acme", "")
	if _, err := stream.Recv(); status.Code(err) != codes.NotFound {
		t.Errorf("the watch ended with %v", err)
	}
	r.place("other", "1", "anvil")
	if got, _ := next(); got.ID != "1" {
		t.Errorf("another tenant's watch gave %v", got)
	}
}

func TestAFullStoreRefusesNewOrdersAndLosesNone(t *testing.T) {
	t.Parallel()
	store, quota := kernel.Set("nats.store-dir", t.TempDir()), filepath.Join(t.TempDir(), "nats.conf")
	must(t, os.WriteFile(quota, []byte("jetstream {max_file_store: 50000}"), 0o600))
	r := start(t, store, kernel.Set("nats.server-config", quota))
	r.forgetIDsQuickly()
	r.want(200, "PUT acme", "")
	item := strings.Repeat("x", 60000) // fills the store, so its fulfilment has no room
	r.place("acme", "1", item)
	r.want(429, "POST acme/orders", fmt.Sprintf(`{"id":"2","item":%q}`, item))
	r.want(404, "GET acme/orders/2", "")
	eventually(t, "repeats have outlasted the window", func() bool {
		if got := r.place("acme", "1", item); got.State != "PENDING" {
			t.Fatal("the order is", got.State)
		}
		s, _ := r.bus.StatusOf("fulfil/acme")
		return s.Failed >= 4
	})
	r.app.RequireStop()

	start(t, store).awaitFulfilled("acme", "1")
}

func TestAnOutageIsUnreadyAndLiveAndNeverA200(t *testing.T) {
	t.Parallel()
	address := freeAddress(t)
	broker := newProcess(t, "broker", "--nats.listen", address, "--nats.store-dir", "store")
	broker.start()
	r := start(t, kernel.Set("nats.url", address))
	r.want(200, "PUT acme", "")
	next := r.watch("acme")

	broker.end(os.Kill)
	eventually(t, "it is unready", func() bool { return !r.passes("/ready") })
	if _, more := next(); more || !r.passes("/health") {
		t.Error("want the watch ended, and the program live")
	}
	brief, cancel := context.WithTimeout(t.Context(), 100*time.Millisecond)
	defer cancel()
	if r.try(brief, order{Tenant: "acme", ID: "1"}, true) {
		t.Error("an order was acknowledged")
	}

	broker.start()
	eventually(t, "it is ready", func() bool { return r.passes("/ready") })
	r.place("acme", "1", "anvil")
	r.awaitFulfilled("acme", "1")
}
