package natsbus_test

import (
	"encoding/json"
	"fmt"
	"testing"
	"time"

	"github.com/nats-io/nats.go"

	"github.com/keelson/keelson/modules/bus"
	"github.com/keelson/keelson/modules/internal/natstest"
)

// tap returns a function that gives the next message that any client sends to the subject.
func tap(t *testing.T, url, subject string) func() *nats.Msg {
	t.Helper()
	nc, _ := natstest.Connect(t, url)
	seen := make(chan *nats.Msg, 1<<14)
	_, err := nc.ChanSubscribe(subject, seen)
	must(t, err)
	must(t, nc.Flush())
	return func() *nats.Msg { return receive(t, seen) }
}

const pullsOfOrders = "$JS.API.CONSUMER.MSG.NEXT.ORDERS.*"

type pullRequest struct {
	Expires  time.Duration `json:"expires"`
	MaxBytes int           `json:"max_bytes"`
}

func decodePull(t *testing.T, msg *nats.Msg) (pull pullRequest) {
	t.Helper()
	must(t, json.Unmarshal(msg.Data, &pull))
	return pull
}

// The server ends such a pull without a word.
func TestAPullWhoseBytesAreUsedUpExactlyIsFollowedByAnother(t *testing.T) {
	t.Parallel()
	url := natstest.Start(t).URL()
	nextPull, nextReply := tap(t, url, pullsOfOrders), tap(t, url, "_INBOX.>")
	p := start(t, on(url), orders)
	got := p.collect("all", "orders.a", bus.Concurrency(8))
	left := decodePull(t, nextPull()).MaxBytes

	must(t, p.Publish(t.Context(), "orders.a", nil))
	empty := nextReply()
	for empty.Subject != "orders.a" {
		empty = nextReply()
	}
	must(t, p.Publish(t.Context(), "orders.a", make([]byte, left-2*empty.Size())))
	receive(t, got)
	receive(t, got)
	// A pull that was sent only once the first counted as lost would be an idle one, of seconds.
	if pull := decodePull(t, nextPull()); pull.Expires >= time.Second {
		t.Errorf("the next pull is %+v, so it did not follow the message", pull)
	}
}

func TestIdleSubscriptionsLeaveBytesForLaterOnes(t *testing.T) {
	t.Parallel()
	url := natstest.Start(t).URL()
	nextPull := tap(t, url, pullsOfOrders)
	p := start(t, on(url), orders)
	for i := range 100 {
		p.collect(fmt.Sprint("s", i), "orders.a")
		if pull := decodePull(t, nextPull()); pull.MaxBytes < 16<<10 {
			t.Fatalf("with %d subscriptions, a pull is %+v", i+1, pull)
		}
	}
}
