package natsbus

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"maps"
	"strings"
	"time"

	"github.com/nats-io/nats.go"
	"github.com/nats-io/nats.go/jetstream"
	"github.com/nats-io/nuid"

	"github.com/keelson/keelson/modules/natsclient"
)

// A second stream that gets the same messages, in another account or behind a leaf node, refuses
// those of a batch. This file asks the broker whether there is one. It sends a message that is
// traced and not delivered, and each server on its route reports where it would have gone.

const (
	// routePrefix is where the reports arrive. It is no inbox, since the user must also be allowed to publish to it.
	routePrefix = "$KEELSON.ROUTE."
	routeLimit  = time.Second
	// After a route that is shared or unknown, no other is asked for during routePause. A missing
	// permission is logged by both sides, so it is met more rarely.
	routePause        = time.Minute
	refusedRoutePause = time.Hour
)

var errSharedRoute = errors.New("the messages also go elsewhere")

// routeReport is what one server did with a traced message.
type routeReport struct {
	Request struct{ Header nats.Header }
	Hops    int // how many servers it passed the message to, each of which reports too
	Events  []struct{ Type, Error string }
}

// depth is how many servers came before. Each adds a number to the header, as in "1.2".
func (r routeReport) depth() int {
	return len(strings.FieldsFunc(r.Request.Header.Get("Nats-Trace-Hop"), func(c rune) bool { return c == '.' }))
}

// mayAskRoute is false for a while after takesAlone has been.
func (s *stream) mayAskRoute() bool {
	at := s.askRouteAt.Load()
	return at == nil || time.Now().After(*at)
}

// takesAlone reports whether the batch's subjects are seen to lead to no other stream. One that is
// added later overlaps every publish in the batch, which could as well have gone first.
func (s *stream) takesAlone(ctx context.Context, batch []*waiter) bool {
	subjects := map[string]bool{}
	for _, w := range batch {
		subjects[w.msg.Subject] = true
	}
	reports := routePrefix + nuid.Next()
	needs := natsclient.Needs{Publish: []string{reports}, Subscribe: []string{reports}}
	err := s.conn.try(ctx, routeLimit, func(ctx context.Context, l *link) error {
		return l.WhilePermitted(ctx, needs, func(ctx context.Context) error { return checkRoutes(ctx, l.NATS, subjects, reports) })
	})
	if err != nil && ctx.Err() == nil && !errors.Is(err, natsclient.ErrDisconnected) {
		pause := routePause
		if errors.Is(err, nats.ErrPermissionViolation) {
			pause = refusedRoutePause
		}
		s.askRouteAt.Store(new(time.Now().Add(pause)))
	}
	return err == nil
}

// checkRoutes returns nil if each subject leads to one stream, and otherwise only to servers and plain subscribers.
func checkRoutes(ctx context.Context, nc *nats.Conn, subjects map[string]bool, reports string) error {
	var major, minor int
	_, _ = fmt.Sscanf(nc.ConnectedServerVersion(), "%d.%d", &major, &minor) // if it fails, the server counts as old
	if major < 2 || major == 2 && minor < 11 {
		return errors.New("the server would deliver a traced message")
	}
	sub, err := nc.SubscribeSync(reports)
	if err != nil {
		return err
	}
	defer sub.Unsubscribe() //nolint:errcheck // it fails only when the connection has closed
	// No stream has this name, so none stores the message even if a reconnection leads to an old server.
	header := nats.Header{"Nats-Trace-Dest": {reports}, "Nats-Trace-Only": {"true"}, jetstream.ExpectedStreamHeader: {"."}}
	for subject := range subjects {
		if err := nc.PublishMsg(&nats.Msg{Subject: subject, Header: header}); err != nil {
			return err
		}
	}
	return readRoutes(ctx, sub, len(subjects))
}

// readRoutes reads the reports on n messages. They come in any order, so it counts those that
// are still due for each depth: a later server's report cannot stand in for an earlier one's.
func readRoutes(ctx context.Context, sub *nats.Subscription, n int) error {
	streams, due := 0, map[int]int{0: n}
	for len(due) > 0 {
		msg, err := sub.NextMsgWithContext(ctx)
		if err != nil {
			return err
		}
		var report routeReport
		if err := json.Unmarshal(msg.Data, &report); err != nil {
			return err
		}
		for _, event := range report.Events {
			switch {
			case event.Type == "js":
				streams++
			case event.Type != "in" && event.Type != "eg", event.Error != "": // an export, an import, a mapping, or a server that cannot tell
				return errSharedRoute
			}
		}
		depth := report.depth()
		due[depth]--
		due[depth+1] += report.Hops
		maps.DeleteFunc(due, func(_, count int) bool { return count == 0 })
	}
	if streams != n {
		return errSharedRoute
	}
	return nil
}
