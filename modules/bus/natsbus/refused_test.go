package natsbus_test

import (
	"context"
	"errors"
	"fmt"
	"strings"
	"sync"
	"testing"

	"github.com/nats-io/nats-server/v2/server"
	"github.com/nats-io/nats.go"

	"github.com/keelson/keelson/kernel"
	"github.com/keelson/keelson/lifecycle"
	"github.com/keelson/keelson/modules/bus"
	"github.com/keelson/keelson/modules/internal/natstest"
	"github.com/keelson/keelson/probes"
)

func denyingPublishes(subjects ...string) natstest.Option {
	return func(o *server.Options) {
		o.NoAuthUser = "app"
		o.Users = []*server.User{{Username: "app", Permissions: &server.Permissions{Publish: &server.SubjectPermission{Deny: subjects}}}}
	}
}

// awaitDegradedBy waits until the program is degraded for a reason that has all these words.
func (p *program) awaitDegradedBy(words ...string) {
	p.t.Helper()
	natstest.Eventually(p.t, fmt.Sprintf("health says %q", words), func() bool {
		report := p.controller.Probes().Report(probes.Readiness)
		for _, word := range words {
			if !strings.Contains(fmt.Sprint(report.Problems), word) {
				return false
			}
		}
		return report.Status == probes.Degraded
	})
}

func TestAForbiddenPublishIsAnErrorOrDegrades(t *testing.T) {
	t.Parallel()
	p := start(t, on(natstest.Start(t, denyingPublishes("orders.secret", "secret", "news")).URL()), orders)
	_, requestErr := p.Request(t.Context(), "secret", nil)
	for _, err := range []error{requestErr, p.Publish(t.Context(), "orders.secret", nil, bus.WithID("1"))} {
		if !errors.Is(err, nats.ErrPermissionViolation) || errors.Is(err, lifecycle.ErrUnavailable) {
			t.Errorf("got %v", err)
		}
	}
	must(t, p.Publish(t.Context(), "news", nil))
	p.awaitDegradedBy("no permission to publish to news")
}

func TestAForbiddenPublishFailsNoOtherInItsBatch(t *testing.T) {
	t.Parallel()
	users := `authorization {users: [{user: app, password: x, permissions: {publish: {deny: ["orders.secret"]}}}]}`
	p := start(t, embeddedWith(t, users), orders, kernel.Set("nats.user", "app"), kernel.Set("nats.password", "x"))
	var callers sync.WaitGroup
	for caller := range 100 {
		callers.Go(func() {
			for i := range 3 {
				forbidden, subject := (caller+i)%4 == 0, "orders.a"
				if forbidden {
					subject = "orders.secret"
				}
				if err := p.Publish(t.Context(), subject, nil); forbidden && !errors.Is(err, nats.ErrPermissionViolation) || !forbidden && err != nil {
					t.Errorf("%s: got %v", subject, err)
				}
			}
		})
	}
	callers.Wait()
	if stored := p.ownStream("ORDERS").CachedInfo().State.Msgs; stored != 225 {
		t.Errorf("%d are stored", stored)
	}
}

func TestASubscriptionThatTheServerRefusesSaysWhy(t *testing.T) {
	t.Parallel()
	ignore := bus.HandlerFunc(func(context.Context, bus.Message) error { return nil })
	for name, c := range map[string]struct {
		option  natstest.Option
		subject string
		want    error
	}{
		"its pulls":                  {denyingPublishes("$JS.API.CONSUMER.MSG.NEXT.ORDERS.>"), "orders.a", nats.ErrPermissionViolation},
		"one too many, durable":      {func(o *server.Options) { o.MaxSubs = 1 }, "orders.a", nats.ErrMaxSubscriptionsExceeded},
		"one too many, at most once": {func(o *server.Options) { o.MaxSubs = 1 }, "news", nats.ErrMaxSubscriptionsExceeded},
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			p := start(t, on(natstest.Start(t, c.option).URL()), orders)
			for range 2 { // the second refusal looks the same as the first
				if err := p.Subscribe(t.Context(), "s", c.subject, ignore); !errors.Is(err, c.want) || errors.Is(err, lifecycle.ErrUnavailable) {
					t.Errorf("got %v", err)
				}
			}
		})
	}
}

func TestAForbiddenAcknowledgementIsReported(t *testing.T) {
	t.Parallel()
	p := start(t, on(natstest.Start(t, denyingPublishes("$JS.ACK.>")).URL()), orders)
	p.roundTrip("orders.a", "first", p.collect("mailer", "orders.a"))
	p.awaitDegradedBy("mailer", "no permission to publish to $JS.ACK.")
}
