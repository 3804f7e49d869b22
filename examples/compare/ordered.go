package main

import (
	"context"
	"errors"
	"fmt"
	"sync"
	"time"

	"github.com/nats-io/nats.go/jetstream"
	"github.com/synadia-io/orbit.go/pcgroups"

	"github.com/keelson/keelson/modules/bus"
	"github.com/keelson/keelson/modules/natsclient"
)

// Both sides keep each key in order across retries and processes, with 16 handlers at once. The
// peer is a static group of pcgroups, its faster kind, with a member for each partition and one
// message at a time for each. Its messages are partitioned as they are stored, which is not timed.
const (
	orderedMessages = 20_000
	orderedKeys     = 1000
	partitions      = 16

	partitionedStream = "PARTS"
)

var members = numbered("m", partitions)

func init() {
	const peer = "pcgroups"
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
				drainKeys(m, conn, "orders.", func(handled func()) { subscribeByKey(b, c.retryWait, fails, handled) })
			})},
			{peer, onNATS(time.Minute, func(m *meter, _ *bus.Bus, conn *natsclient.Conn) {
				createGroup(conn)
				var leave func()
				drainKeys(m, conn, "parts.", func(handled func()) { leave = consumeInGroup(conn, c.retryWait, fails, handled) })
				leave()
			})},
		}})
	}
}

// drainKeys stores the messages, and then measures a new subscriber's handling of them.
func drainKeys(m *meter, conn *natsclient.Conn, prefix string, subscribe func(handled func())) {
	data := make([]byte, 128)
	for i := range orderedMessages {
		key := i % orderedKeys
		must(conn.JetStream.PublishAsync(fmt.Sprint(prefix, key), data))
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

// consumeInGroup joins a static group once for each partition, and returns what leaves it.
func consumeInGroup(conn *natsclient.Conn, retryWait time.Duration, fails func(sequence, attempt uint64) bool, handled func()) (leave func()) {
	handle := func(msg jetstream.Msg) {
		meta := must(msg.Metadata())
		if fails(meta.Sequence.Stream, meta.NumDelivered) {
			check(msg.NakWithDelay(retryWait))
			return
		}
		check(msg.Ack())
		handled()
	}
	config := jetstream.ConsumerConfig{AckPolicy: jetstream.AckExplicitPolicy, MaxAckPending: 1}
	var joined []pcgroups.ConsumerGroupConsumeContext
	for _, member := range members {
		joined = append(joined, must(pcgroups.StaticConsume(context.Background(), conn.JetStream, partitionedStream, "reader", member, handle, config)))
	}
	return func() {
		for _, c := range joined {
			c.Stop()
			check(<-c.Done())
		}
	}
}

// createGroup makes a stream whose subjects begin with their partition, as a static group needs.
func createGroup(conn *natsclient.Conn) {
	ctx := context.Background()
	must(conn.JetStream.CreateStream(ctx, jetstream.StreamConfig{
		Name: partitionedStream, Subjects: []string{"parts.*"},
		SubjectTransform: &jetstream.SubjectTransformConfig{Source: "parts.*", Destination: fmt.Sprintf("{{partition(%d,1)}}.parts.{{wildcard(1)}}", partitions)},
	}))
	must(pcgroups.CreateStatic(ctx, conn.JetStream, partitionedStream, "reader", partitions, nil, members, nil))
}
