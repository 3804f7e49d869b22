package main

import (
	"context"
	"fmt"
	"io"
	"net"
	"net/http"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"time"

	"github.com/nats-io/nats-server/v2/server"
	"github.com/nats-io/nats.go"
	"github.com/nats-io/nats.go/jetstream"
)

const endToEndGroup = 0

// orderLoad is orders placed over REST, and timed from the first to the last fulfilment.
type orderLoad struct {
	callers, tenants, orders int
	cluster                  bool
}

func init() {
	for _, c := range []struct {
		name   string
		load   orderLoad
		target float64
	}{
		{"1 caller", orderLoad{callers: 1, tenants: 1, orders: 1500}, 1},
		{"16 callers", orderLoad{callers: 16, tenants: 1, orders: 4000}, 1},
		{"64 callers", orderLoad{callers: 64, tenants: 1, orders: 8000}, 2},
		{"256 callers", orderLoad{callers: 256, tenants: 1, orders: 10_000}, 2.5},
		{"64 callers and 100 tenants", orderLoad{callers: 64, tenants: 100, orders: 6000}, 1},
		{"64 callers on three brokers", orderLoad{callers: 64, tenants: 1, orders: 4000, cluster: true}, 1},
	} {
		add(row{group: endToEndGroup, name: "`orders` end to end, " + c.name, against: "bare", target: c.target, slow: true, contenders: []contender{
			{keelson, func(m *meter) { c.load.run(m, startOrders) }},
			{"bare", func(m *meter) { c.load.run(m, startBare) }},
		}})
	}
}

func (l orderLoad) run(m *meter, start func(store string, env []string, args ...string) orders) {
	dir := must(os.MkdirTemp("", "orders"))
	defer os.RemoveAll(dir)
	broker := unusedAddress()
	args := []string{"--nats.listen=" + broker}
	if l.cluster {
		defer startCluster(dir, broker)()
		args = []string{"--nats.url=nats://" + broker, "--nats.replicas=3"}
	}
	o := start(dir, nil, args...)
	defer kill(o.cmd)

	client := &http.Client{Transport: &http.Transport{MaxIdleConnsPerHost: l.callers}}
	defer client.CloseIdleConnections()
	// As a real caller does, this asks again until it gets a 200.
	call := func(method, path, body string) {
		awaitTrue(func() bool {
			response, err := client.Do(must(http.NewRequest(method, "http://"+o.http+"/v1/tenants/"+path, strings.NewReader(body))))
			if err != nil {
				return false
			}
			defer response.Body.Close()
			_, err = io.Copy(io.Discard, response.Body)
			return err == nil && response.StatusCode == http.StatusOK
		})
	}
	for i := range l.tenants {
		call(http.MethodPut, fmt.Sprint("t", i), "")
	}
	nc := must(nats.Connect(broker))
	defer nc.Close()
	fulfilments := must(must(jetstream.New(nc)).Stream(context.Background(), "FULFILMENTS"))

	var placed atomic.Int64
	placeUpTo := func(total int) {
		var callers sync.WaitGroup
		for range l.callers {
			callers.Go(func() {
				for n := int(placed.Add(1)); n <= total; n = int(placed.Add(1)) {
					call(http.MethodPost, fmt.Sprint("t", n%l.tenants, "/orders"), fmt.Sprintf(`{"id":"%d","item":"anvil"}`, n))
				}
			})
		}
		callers.Wait()
		placed.Store(int64(total))
		awaitTrue(func() bool { return must(fulfilments.Info(context.Background())).State.NumSubjects >= uint64(total) })
	}
	warmUpOrders := l.orders / 10
	placeUpTo(warmUpOrders)
	m.time(l.orders, func() { placeUpTo(warmUpOrders + l.orders) })
	m.allocs = 0 // those of this process say nothing about the program
}

// startCluster runs three brokers that sync each write. The first listens at address.
func startCluster(dir, address string) (stop func()) {
	routes := []string{unusedAddress(), unusedAddress(), unusedAddress()}
	var brokers []*server.Server
	for i, listen := range []string{address, unusedAddress(), unusedAddress()} {
		clients, route := must(net.ResolveTCPAddr("tcp", listen)), must(net.ResolveTCPAddr("tcp", routes[i]))
		ns := must(server.NewServer(&server.Options{
			ServerName: fmt.Sprint("n", i), Host: "127.0.0.1", Port: clients.Port, NoSigs: true,
			JetStream: true, StoreDir: filepath.Join(dir, fmt.Sprint(i)), SyncAlways: true,
			Cluster: server.ClusterOpts{Name: "compare", Host: "127.0.0.1", Port: route.Port},
			Routes:  server.RoutesFromStr("nats://" + strings.Join(routes, ",nats://")),
		}))
		ns.Start()
		brokers = append(brokers, ns)
	}
	awaitTrue(func() bool {
		return slices.ContainsFunc(brokers, func(ns *server.Server) bool { return len(ns.JetStreamClusterPeers()) == len(brokers) })
	})
	return func() {
		for _, ns := range brokers {
			ns.Shutdown()
			ns.WaitForShutdown()
		}
	}
}

func unusedAddress() string {
	listener := must(net.Listen("tcp", "127.0.0.1:0"))
	defer listener.Close()
	return listener.Addr().String()
}

func awaitTrue(done func() bool) {
	for began := time.Now(); !done(); time.Sleep(2 * time.Millisecond) {
		if time.Since(began) > 2*time.Minute {
			panic("the program made no progress for two minutes")
		}
	}
}
