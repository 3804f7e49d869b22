package natsserver

import (
	"context"
	"fmt"
	"time"

	"github.com/nats-io/nats-server/v2/server"

	"github.com/keelson/keelson/lifecycle"
)

const quotaInterval = time.Second

// StoreRoom returns how many more bytes the store's quota allows. known is false without
// JetStream, and between generations.
func (s *Server) StoreRoom() (free int64, known bool) {
	g := s.running.Load()
	if g == nil {
		return 0, false
	}
	used, quota, known := storeUsage(g.nats)
	return max(quota-int64(used.Store), 0), known
}

func storeUsage(ns *server.Server) (used server.JetStreamStats, quota int64, known bool) {
	js, err := ns.Jsz(nil)
	if err != nil || js.Disabled || js.Config.MaxStore <= 0 {
		return used, 0, false
	}
	return js.JetStreamStats, js.Config.MaxStore, true
}

// awaitRoom returns an error once a restart would give the store room that it needs, and
// nil when ctx ends.
//
// NATS sets its quota to three quarters of what is stored or free when it starts, and
// cannot change that afterwards. A server that started while the disk was full would
// therefore refuse messages for ever.
func awaitRoom(ctx context.Context, ns *server.Server, dir string, freeBefore int64) error {
	const margin = 1 << 20 // keeps small changes in a small store from restarting it
	// NATS measured the disk between these two moments. Unless the disk has gained room
	// since, a restart would find the same quota.
	freeAfter, _ := freeDisk(dir)
	atStart, _, _ := storeUsage(ns)
	roomAtStart := min(freeBefore, freeAfter) + int64(atStart.Store)

	ticker := time.NewTicker(quotaInterval)
	defer ticker.Stop()
	for {
		select {
		case <-ticker.C:
		case <-ctx.Done():
			return nil
		}
		used, quota, _ := storeUsage(ns)
		free, known := freeDisk(dir)
		room := free + int64(used.Store)
		possible := room / 4 * 3
		left := quota - int64(max(used.Store, used.ReservedStore))
		// A quota that is a sliver of the disk also refuses new streams, with nothing stored.
		needed := left < max(quota/10, 8*margin) || quota < possible/10
		if known && needed && possible > quota+quota/4+margin && room > roomAtStart+roomAtStart/8 {
			return fmt.Errorf("the server is briefly %w to raise the store's quota from %d to %d bytes, now that the disk has room",
				lifecycle.ErrUnavailable, quota, possible)
		}
	}
}
