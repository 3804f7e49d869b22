package main

import (
	"context"
	"fmt"
	"os"
	"sync"
	"time"

	"github.com/ThreeDotsLabs/watermill"
	"github.com/ThreeDotsLabs/watermill/message"
	"github.com/ThreeDotsLabs/watermill/pubsub/gochannel"
	"github.com/nats-io/nats.go"
	"github.com/nats-io/nats.go/jetstream"

	"github.com/keelson/keelson/lifecycle"
	"github.com/keelson/keelson/modules/bus"
	"github.com/keelson/keelson/modules/bus/membus"
	"github.com/keelson/keelson/modules/bus/natsbus"
	"github.com/keelson/keelson/modules/natsclient"
	"github.com/keelson/keelson/modules/natsserver"
)

const (
	busGroup = 7
	// Only storedSubject is in a stream.
	plainSubject, storedSubject = "news.today", "orders.placed"
)

func init() {
	for _, subscribers := range []int{1, 8} {
		add(row{group: busGroup, name: fmt.Sprintf("`membus`, 128 bytes to %d", subscribers), against: "watermill", target: 8, contenders: []contender{
			{keelson, func(m *meter) {
				c := lifecycle.NewController(lifecycle.WithLogger(quietInfoLogger()))
				b := must(bus.New(membus.New(membus.Config{}), bus.Settings{}))
				check(b.Register(c))
				check(c.Start(context.Background()))
				throughBus(m, b, flow{plainSubject, subscribers, 128, 1_000_000 / subscribers, 5000})
				check(c.Stop(context.Background()))
			}},
			// It is at its fastest out of order.
			{"watermill", func(m *meter) { throughWatermill(m, flow{plainSubject, subscribers, 128, 160_000 / subscribers, 100}) }},
			{"floor", func(m *meter) {
				throughChannels(m, flow{plainSubject, subscribers, 128, 1_000_000 / subscribers, 5000})
			}},
		}})
	}
	for _, c := range []struct {
		publishers int
		target     float64
	}{{1, 0.9}, {64, 2}, {256, 5}} {
		data := make([]byte, 128)
		add(row{group: busGroup, name: fmt.Sprintf("Durable publish, synced, %d at once", c.publishers), against: "nats.go", target: c.target, contenders: []contender{
			{keelson, onNATS(0, func(m *meter, b *bus.Bus, _ *natsclient.Conn) {
				m.loop(c.publishers, 2000+100*c.publishers, func(n int) {
					check(b.Publish(context.Background(), storedSubject, data, bus.WithID(fmt.Sprint(n))))
				})
			})},
			{"nats.go", onNATS(0, func(m *meter, _ *bus.Bus, conn *natsclient.Conn) {
				m.loop(c.publishers, 2560, func(n int) {
					must(conn.JetStream.Publish(context.Background(), storedSubject, data, jetstream.WithMsgID(fmt.Sprint(n))))
				})
			})},
		}})
	}
	for _, size := range []struct {
		name                string
		bytes, core, stored int
		window              int
	}{{"128 bytes", 128, 500_000, 100_000, 5000}, {"1 MiB", 1 << 20, 200, 100, 10}} {
		core, stored := flow{plainSubject, 1, size.bytes, size.core, size.window}, flow{storedSubject, 1, size.bytes, size.stored, size.stored}
		add(row{group: busGroup, name: "Core NATS, publishing and consuming " + size.name, against: "nats.go", target: 0.8, contenders: []contender{
			{keelson, onNATS(time.Minute, func(m *meter, b *bus.Bus, _ *natsclient.Conn) { throughBus(m, b, core) })},
			{"nats.go", onNATS(time.Minute, func(m *meter, _ *bus.Bus, conn *natsclient.Conn) {
				core.run(m, func(_ int, got func()) { must(conn.NATS.Subscribe(core.subject, func(*nats.Msg) { got() })) },
					func(data []byte) { check(conn.NATS.Publish(core.subject, data)) })
			})},
		}}, row{group: busGroup, name: "JetStream, consuming " + size.name, against: "nats.go", target: 0.8, contenders: []contender{
			{keelson, onNATS(time.Minute, func(m *meter, b *bus.Bus, conn *natsclient.Conn) {
				stored.drain(m, conn, func(got func()) { check(b.Subscribe(context.Background(), "reader", stored.subject, counting(got))) })
			})},
			{"nats.go", onNATS(time.Minute, func(m *meter, _ *bus.Bus, conn *natsclient.Conn) {
				var consuming jetstream.ConsumeContext
				stored.drain(m, conn, func(got func()) {
					config := jetstream.ConsumerConfig{Durable: "reader", FilterSubject: stored.subject, MaxAckPending: 20_000}
					consumer := must(conn.JetStream.CreateConsumer(context.Background(), "ORDERS", config))
					// Its default of 500 messages would overflow the server's buffer with large ones.
					consuming = must(consumer.Consume(func(msg jetstream.Msg) { check(msg.Ack()); got() }, jetstream.PullMaxMessages(min(500, 16<<20/stored.size))))
				})
				consuming.Stop()
			})},
		}})
	}
	for _, kind := range [][2]string{{"core NATS", "news."}, {"durable", "orders."}} {
		for _, n := range []int{1000, 10_000} {
			add(row{group: busGroup, name: fmt.Sprintf("Attach, restart and stop %d %s subscriptions, each", n, kind[0]), slow: true, contenders: []contender{
				{keelson, func(m *meter) { cycleSubscriptions(m, kind[1], n) }},
			}})
		}
	}
}

// flow is messages sent in windows, each of which every subscriber has before the next.
type flow struct {
	subject                          string
	subscribers, size, count, window int
}

func (f flow) counter(done *sync.WaitGroup) func() {
	n := 0
	return func() {
		n++
		if n%f.window == 0 {
			done.Done()
		}
	}
}

func (f flow) run(m *meter, subscribe func(i int, got func()), publish func([]byte)) {
	var done sync.WaitGroup
	for i := range f.subscribers {
		subscribe(i, f.counter(&done))
	}
	data := make([]byte, f.size)
	m.time(f.count, func() {
		for range f.count / f.window {
			done.Add(f.subscribers)
			for range f.window {
				publish(data)
			}
			done.Wait()
		}
	})
}

// drain stores the messages, and then measures a new subscriber's reading of them.
func (f flow) drain(m *meter, conn *natsclient.Conn, subscribe func(got func())) {
	data := make([]byte, f.size)
	for i := 1; i <= f.count; i++ {
		must(conn.JetStream.PublishAsync(f.subject, data))
		if i%min(1000, 8<<20/f.size) == 0 || i == f.count {
			<-conn.JetStream.PublishAsyncComplete()
		}
	}
	var done sync.WaitGroup
	done.Add(1)
	m.time(f.count, func() {
		subscribe(f.counter(&done))
		done.Wait()
	})
}

func counting(got func()) bus.HandlerFunc {
	return func(context.Context, bus.Message) error {
		got()
		return nil
	}
}

func throughBus(m *meter, b *bus.Bus, f flow) {
	ctx := context.Background()
	f.run(m, func(i int, got func()) { check(b.Subscribe(ctx, fmt.Sprint(i), f.subject, counting(got))) },
		func(data []byte) { check(b.Publish(ctx, f.subject, data)) })
}

func throughWatermill(m *meter, f flow) {
	channel := gochannel.NewGoChannel(gochannel.Config{OutputChannelBuffer: int64(f.window)}, watermill.NopLogger{})
	f.run(m, func(_ int, got func()) {
		messages := must(channel.Subscribe(context.Background(), f.subject))
		go func() {
			for msg := range messages {
				msg.Ack()
				got()
			}
		}()
	}, func(data []byte) { check(channel.Publish(f.subject, message.NewMessage("", data))) })
	check(channel.Close())
}

func throughChannels(m *meter, f flow) {
	var channels []chan []byte
	f.run(m, func(_ int, got func()) {
		ch := make(chan []byte, f.window)
		channels = append(channels, ch)
		go func() {
			for range ch {
				got()
			}
		}()
	}, func(data []byte) {
		for _, ch := range channels {
			ch <- data
		}
	})
	for _, ch := range channels {
		close(ch)
	}
}

// startNATS starts a bus on an embedded server, which syncs each write if syncEvery is 0.
func startNATS(syncEvery time.Duration) (c *lifecycle.Controller, b *bus.Bus, client *natsclient.Client, dir string) {
	dir = must(os.MkdirTemp("", "compare"))
	server := must(natsserver.New(natsserver.Config{StoreDir: dir, SyncInterval: syncEvery}, nil))
	client = must(natsclient.New(natsclient.DefaultConfig(), server, nil))
	streams := []bus.StreamConfig{{Name: "ORDERS", Subjects: []string{"orders.>"}}}
	b = must(bus.New(natsbus.New(client, natsbus.DefaultConfig()), bus.Settings{Streams: streams}))
	c = lifecycle.NewController(lifecycle.WithLogger(quietInfoLogger()))
	check(c.Register("natsserver", server))
	check(c.Register("nats", client, lifecycle.After("natsserver")))
	check(b.Register(c, lifecycle.After("nats")))
	check(c.Start(context.Background()))
	return c, b, client, dir
}

// onNATS gives the bus and nats.go the same server, stream and connection.
func onNATS(syncEvery time.Duration, work func(*meter, *bus.Bus, *natsclient.Conn)) func(*meter) {
	return func(m *meter) {
		c, b, client, dir := startNATS(syncEvery)
		defer os.RemoveAll(dir)
		check(client.Use(context.Background(), func(conn *natsclient.Conn) error {
			work(m, b, conn)
			return nil
		}))
		check(c.Stop(context.Background()))
	}
}

func cycleSubscriptions(m *meter, prefix string, n int) {
	c, b, _, dir := startNATS(0)
	defer os.RemoveAll(dir)
	ctx, cancel := context.WithTimeout(context.Background(), 10*time.Minute)
	defer cancel()
	keys := numbered("t", n)
	set := b.Set("tenant", func(key string) (string, bus.Handler) { return prefix + key, counting(func() {}) })
	open := func() {
		for _, key := range keys {
			check(set.Add(ctx, key))
		}
	}
	m.time(n, func() {
		check(set.Sync(ctx, keys))
		open()
		check(c.Restart(ctx, "bus"))
		open()
		check(set.Sync(ctx, nil))
	})
	check(c.Stop(ctx))
}
