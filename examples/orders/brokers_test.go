package main

import (
	"archive/zip"
	"fmt"
	"io/fs"
	"net/http"
	"os"
	"path/filepath"
	"strings"
	"syscall"
	"testing"

	"go.uber.org/fx"

	"github.com/keelson/keelson/kernel"
	"github.com/keelson/keelson/probes"
)

// startBroker runs one broker, whose configuration file holds text.
func startBroker(t *testing.T, text string) (broker *process, url fx.Option) {
	listen, file := freeAddress(t), filepath.Join(t.TempDir(), "nats.conf")
	must(t, os.WriteFile(file, []byte(text), 0o600))
	broker = newProcess(t, "broker", "--nats.listen", listen, "--nats.server-config", file, "--stop.drain-delay", "0s")
	broker.start()
	broker.awaitReady()
	return broker, kernel.Set("nats.url", "nats://"+listen)
}

func account(limits, permissions string) string {
	return fmt.Sprintf("accounts {A {jetstream {%s}, users: [{user: app, password: p, permissions: {%s}}]}}\n", limits, permissions)
}

var asApp = fx.Options(kernel.Set("nats.user", "app"), kernel.Set("nats.password", "p"))

// takeOrders places more orders than any of the brokers' limits, and watches them.
func (r *replica) takeOrders() {
	r.t.Helper()
	const orders = 20
	r.want(200, "PUT acme", "")
	next := r.watch("acme")
	for i := range orders {
		r.place("acme", fmt.Sprint(i), "anvil")
	}
	for range orders {
		if _, more := next(); !more {
			r.t.Fatal("the watch ended")
		}
	}
	r.want(404, "GET acme/orders/unknown", "")
}

func TestItWorksUnderABrokersLimitsWithAPrivateInbox(t *testing.T) {
	t.Parallel()
	_, url := startBroker(t, "jetstream {store_dir: store, limits {max_ack_pending: 8, max_request_batch: 4}}\n"+
		account("max_file: 1GB, max_bytes_required: true", `subscribe: ["_INBOX_app.>"]`))
	start(t, url, asApp, kernel.Set("nats.inbox-prefix", "_INBOX_app")).takeOrders()
}

func TestAStartWithTheBrokerDownShowsItsAddressAndTheCause(t *testing.T) {
	t.Parallel()
	broker := freeAddress(t)
	p := newProcess(t, "orders", "--nats.url", "nats://app:secret@"+broker)
	p.start()
	eventually(t, "the page says why", func() bool {
		_, page := p.do(t.Context(), http.MethodGet, p.opsAddr+"/status#page", "")
		if strings.Contains(page, "secret@") {
			t.Fatal("it shows the password")
		}
		_, finding, _ := strings.Cut(page, "is holding up the start")
		finding = finding[:min(len(finding), 500)]
		return strings.Contains(finding, broker) && strings.Contains(finding, "connection refused")
	})
}

func TestItWorksThroughALeafNode(t *testing.T) {
	t.Parallel()
	leaves := freeAddress(t)
	startBroker(t, fmt.Sprintf("jetstream {store_dir: store, domain: hub}, leafnodes {listen: %q}", leaves))
	_, url := startBroker(t, fmt.Sprintf(`leafnodes {remotes: [{url: "nats://%s"}]}`, leaves))
	start(t, url, kernel.Set("nats.domain", "hub")).takeOrders()
}

func TestAPermissionThatIsMissingIsNamedAndIsNoOutage(t *testing.T) {
	t.Parallel()
	_, url := startBroker(t, "jetstream {store_dir: store}\n"+
		account("", `publish: {deny: ["$JS.API.STREAM.MSG.GET.ORDERS", "$JS.API.CONSUMER.CREATE.FULFILMENTS.>"]}`))
	r := start(t, url, asApp)
	r.want(200, "PUT acme", "")
	for path, subject := range map[string]string{"orders/1": "STREAM.MSG.GET.ORDERS", "watch": "CONSUMER.CREATE.FULFILMENTS"} {
		code, body := r.do(t.Context(), http.MethodGet, r.httpAddr+"/v1/tenants/acme/"+path, "")
		if code != http.StatusInternalServerError || !strings.Contains(body, "permission to publish to $JS.API."+subject) {
			t.Errorf("%s: got %d %s", path, code, body)
		}
	}
}

func TestAnOrderThatTheBrokerCannotReadIsNotUnknown(t *testing.T) {
	t.Parallel()
	broker, url := startBroker(t, "jetstream {store_dir: store}")
	r := start(t, url)
	r.want(200, "PUT acme", "")
	r.place("acme", "1", "anvil")
	r.awaitFulfilled("acme", "1")
	broker.end(syscall.SIGTERM) // empties its cache
	broker.start()
	broker.awaitReady()

	// A directory in a block's place makes each read fail, as a lack of descriptors would.
	block := filepath.Join(broker.dir, "store", "jetstream", "$G", "streams", fulfilledStream.Name, "msgs", "1.blk")
	must(t, os.Rename(block, block+".away"))
	must(t, os.Mkdir(block, 0o700))
	eventually(t, "the answer says that the read failed", func() bool {
		code, body := r.do(t.Context(), http.MethodGet, r.httpAddr+"/v1/tenants/acme/orders/1", "")
		if code == http.StatusNotFound || strings.Contains(body, "PENDING") {
			t.Fatalf("got %d %s", code, body)
		}
		return code == http.StatusServiceUnavailable && strings.Contains(body, "cannot read")
	})
}

// Each store has the tenant acme with a fulfilled order, and the deleted tenant globex
// with one that is fulfilled and one that waits.
func TestAStoreOfTheFirstReleaseOpensWhole(t *testing.T) {
	t.Parallel()
	archive, err := zip.OpenReader("testdata/format-1.zip")
	must(t, err)
	defer archive.Close()
	for _, ended := range []string{"stopped", "killed"} {
		files, err := fs.Sub(archive, ended)
		must(t, err)
		dir := t.TempDir()
		must(t, os.CopyFS(dir, files))
		r := start(t, kernel.Set("nats.store-dir", dir))
		r.want(404, "GET globex/orders/1", "")
		r.want(200, "PUT globex", "")
		for key, item := range map[[2]string]string{{"acme", "1"}: "anvil", {"globex", "1"}: "anvil", {"globex", "2"}: "rope"} {
			if got := r.awaitFulfilled(key[0], key[1]); got.Item != item {
				t.Errorf("%s: got %v", ended, got)
			}
		}
		if _, info := r.stream(fulfilledStream.Name); info.State.Msgs != 3 {
			t.Errorf("%s: %d fulfilments", ended, info.State.Msgs)
		}
		if report := r.controller.Probes().Report(probes.Readiness); report.Status != probes.OK {
			t.Errorf("%s: %v", ended, report)
		}
	}
}
