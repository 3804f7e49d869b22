package natsbus_test

import (
	"errors"
	"fmt"
	"strings"
	"sync"
	"testing"

	"github.com/nats-io/nats.go/jetstream"

	"github.com/keelson/keelson/kernel"
	"github.com/keelson/keelson/modules/bus"
	"github.com/keelson/keelson/modules/internal/natstest"
)

// A refused message must be neither stored, nor taken for a duplicate when it comes again.
func TestEveryResultIsTrueAsAStreamFillsUp(t *testing.T) {
	t.Parallel()
	for name, c := range map[string]struct {
		limits   bus.StreamConfig
		replicas int
	}{
		"messages":            {bus.StreamConfig{MaxMessages: 100}, 1},
		"bytes":               {bus.StreamConfig{MaxBytes: 20_000}, 1},
		"bytes, in a cluster": {bus.StreamConfig{MaxBytes: 20_000}, 3},
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			var url string
			if c.replicas > 1 {
				url = natstest.StartCluster(t, c.replicas).URL()
			} else {
				url = natstest.Start(t, syncAlways).URL()
			}
			c.limits.Name, c.limits.Subjects = "ORDERS", []string{"orders.a"}
			p := start(t, on(url), bus.Stream(c.limits), kernel.Set("nats.replicas", c.replicas))
			_, js := natstest.Connect(t, url)
			stream, err := js.Stream(t.Context(), "ORDERS")
			must(t, err)
			var stored [300]uint64
			for round := range 2 {
				var wg sync.WaitGroup
				for i := range stored {
					m := bus.Message{Subject: "orders.a", Data: fmt.Appendf(nil, "%0100d", i)}
					if stored[i] != 0 {
						continue
					} else if i%2 == 0 {
						m.ID = fmt.Sprint(i)
					}
					wg.Go(func() {
						r, err := p.PublishMessage(t.Context(), m)
						stored[i] = r.Sequence
						if r.Duplicate && m.ID == "" || err != nil && (round > 0 || !errors.Is(err, bus.ErrFull) || strings.Contains(err.Error(), "nats: nats:")) {
							t.Errorf("round %d, message %d: got %+v, %v", round, i, r, err)
						}
					})
				}
				wg.Wait()
				checkStored(t, stream, stored[:])
				config := stream.CachedInfo().Config
				config.MaxBytes, config.MaxMsgs = -1, -1
				_, err = js.UpdateStream(t.Context(), config)
				must(t, err)
			}
		})
	}
}

// checkStored fails unless the stream has message i at sequences[i], if not zero, and no other.
func checkStored(t *testing.T, stream jetstream.Stream, sequences []uint64) {
	t.Helper()
	var count uint64
	for i, sequence := range sequences {
		if sequence == 0 {
			continue
		}
		count++
		if m, err := stream.GetMsg(t.Context(), sequence); err != nil || string(m.Data) != fmt.Sprintf("%0100d", i) {
			t.Fatalf("message %d is not at %d: %v", i, sequence, err)
		}
	}
	info, err := stream.Info(t.Context())
	must(t, err)
	if info.State.Msgs != count {
		t.Fatalf("%d are stored, and %d callers were told so", info.State.Msgs, count)
	}
}
