package natsserver

import (
	"context"
	"errors"
	"fmt"
	"strings"
	"time"

	"github.com/nats-io/nats-server/v2/server"

	"github.com/keelson/keelson/probes"
)

// readyPoll is just long enough for ReadyForConnections to sleep instead of spinning.
const readyPoll = 26 * time.Millisecond

func (s *Server) checks() []probes.Check {
	return []probes.Check{
		// A member of a cluster is ready while it follows a leader. A single stream that
		// is catching up, as each new one does, is no reason to turn work away.
		{Name: "ready", Interval: time.Second, Timeout: 5 * time.Second, Run: s.check(server.HealthzOptions{JSMetaOnly: true})},
		{Name: "live", Kind: probes.Liveness, Timeout: 10 * time.Second, Run: s.check(server.HealthzOptions{JSEnabledOnly: true})},
		{Name: "store", Timeout: time.Minute, Run: s.checkRoom},
		{Name: "data", Interval: 2 * time.Second, Timeout: time.Minute, Run: s.checkLosses},
	}
}

// checkRoom warns of a store that is filling. A full one is still ready: it can be read,
// and consumed from, which may be what makes room.
func (s *Server) checkRoom(context.Context) error {
	g := s.running.Load()
	if g == nil {
		return nil
	}
	used, quota, known := storeUsage(g.nats)
	if !known || int64(used.Store) < quota/10*9 {
		return nil
	}
	return fmt.Errorf("%w: the store holds %d of its %d bytes, and refuses messages when full: remove some, free some disk, or restart with a larger max_file_store",
		probes.ErrDegraded, used.Store, quota)
}

func (s *Server) check(opts server.HealthzOptions) func(context.Context) error {
	return func(context.Context) error {
		g := s.running.Load()
		if g == nil { // between generations, where the service's own state tells
			return nil
		}
		for _, problem := range healthz(g.nats, opts) {
			// The start has judged recovery. From then on, this is said of a stream that is
			// being created or deleted.
			if !strings.HasSuffix(problem.Error, "could not be recovered") {
				return errors.New(problem.Error)
			}
		}
		return nil
	}
}

// healthz returns what the server says is wrong with it. The server gives itself a
// millisecond to look at its listeners, which a busy machine can miss, so that answer
// counts only if a longer look agrees.
func healthz(ns *server.Server, opts server.HealthzOptions) []server.HealthzError {
	opts.Details = true
	for {
		problems := ns.Healthz(&opts).Errors
		if len(problems) == 0 || problems[0].Type != server.HealthzErrorConn || !ns.ReadyForConnections(time.Second) {
			return problems
		}
	}
}
