package main

import (
	"context"
	"errors"
	"fmt"
	"sync"
	"time"

	"github.com/nats-io/nats.go/jetstream"

	"github.com/keelson/keelson/modules/bus"
	"github.com/keelson/keelson/modules/natsclient"
)

// Both sides keep each key in order across retries and processes, with 16 handlers at once. The
// peer does it as pcgroups does: a consumer for each partition of the keys, with one message at a time.
const (
	orderedMessages = 20_000
	orderedKeys     = 1000
	partitions      = 16
)

func init() {
	const peer = "16 consumers"
	for _, c := range []struct {
		name      string
		failEvery uint64
		retryWait time.Duration
		target    float64
	}{
		{"0.5% retried after 1 s", 199, time.Second, 3}, // the bus's default wait
		{"0.5% retried after 100 ms", 199, 100 * time.Millisecond, 0},
		{"none retried", orderedMessages + 1, time.Second, 0},
	} {
		fails := func(sequence, attempt uint64) bool { return attempt == 1 && sequence%c.failEvery == 0 }
		add(row{group: busGroup, name: "In order for each of 1000 keys, " + c.name, against: peer, target: c.target, slow: c.target > 0, contenders: []contender{
			{keelson, onNATS(time.Minute, func(m *meter, b *bus.Bus, conn *natsclient.Conn) {
				drainKeys(m, conn, func(handled func()) { subscribeByKey(b, c.retryWait, fails, handled) })
			})},
			{peer, onNATS(time.Minute, func(m *meter, _ *bus.Bus, conn *natsclient.Conn) {
				var consuming []jetstream.ConsumeContext
				drainKeys(m, conn, func(handled func()) {
					for partition := range partitions {
						consuming = append(consuming, consumePartition(conn, partition, c.retryWait, fails, handled))
					}
				})
				for _, c := range consuming {
					c.Stop()
				}
			})},
		}})
	}
}

// drainKeys stores the messages, and then measures a new subscriber's handling of them.
func drainKeys(m *meter, conn *natsclient.Conn, subscribe func(handled func())) {
	data := make([]byte, 128)
	for i := range orderedMessages {
		key := i % orderedKeys
		must(conn.JetStream.PublishAsync(fmt.Sprintf("orders.%d.%d", key%partitions, key), data))
		if key == orderedKeys-1 {
			<-conn.JetStream.PublishAsyncComplete()
		}
	}
	var done sync.WaitGroup
	done.Add(orderedMessages)
	m.time(orderedMessages, func() {
		subscribe(done.Done)
		done.Wait()
	})
}

func subscribeByKey(b *bus.Bus, retryWait time.Duration, fails func(sequence, attempt uint64) bool, handled func()) {
	handler := bus.HandlerFunc(func(_ context.Context, m bus.Message) error {
		if fails(m.Sequence, uint64(m.Attempt)) {
			return errors.New("not yet")
		}
		handled()
		return nil
	})
	check(b.Subscribe(context.Background(), "reader", "orders.>", handler,
		bus.OrderBy(func(m bus.Message) string { return m.Subject }), bus.Concurrency(partitions), bus.Retry(10, retryWait, retryWait)))
}

func consumePartition(conn *natsclient.Conn, partition int, retryWait time.Duration, fails func(sequence, attempt uint64) bool, handled func()) jetstream.ConsumeContext {
	config := jetstream.ConsumerConfig{Durable: fmt.Sprint("reader-", partition), FilterSubject: fmt.Sprintf("orders.%d.*", partition), MaxAckPending: 1}
	consumer := must(conn.JetStream.CreateConsumer(context.Background(), "ORDERS", config))
	return must(consumer.Consume(func(msg jetstream.Msg) {
		meta := must(msg.Metadata())
		if fails(meta.Sequence.Stream, meta.NumDelivered) {
			check(msg.NakWithDelay(retryWait))
			return
		}
		check(msg.Ack())
		handled()
	}))
}
