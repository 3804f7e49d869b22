package natsclient_test

import (
	"context"
	"errors"
	"fmt"
	"testing"

	"github.com/nats-io/nats.go"

	"github.com/keelson/keelson/lifecycle"
	"github.com/keelson/keelson/modules/internal/natstest"
	"github.com/keelson/keelson/modules/natsclient"
)

// confined returns a connection of a user with these permissions.
func confined(t *testing.T, server, permissions string, edit func(*natsclient.Config)) *natsclient.Conn {
	text := fmt.Sprintf("%s\nauthorization {users: [{user: app, password: p, permissions: {%s}}]}", server, permissions)
	cfg := to(natstest.Start(t, natstest.Config(t, text)).URL())
	cfg.User, cfg.Password = "app", "p"
	if edit != nil {
		edit(&cfg)
	}
	return start(t, cfg).conn()
}

func accountInfo(t *testing.T, conn *natsclient.Conn) error {
	return conn.WhilePermitted(t.Context(), natsclient.Needs{Publish: []string{"$JS.API.INFO"}}, func(ctx context.Context) error {
		_, err := conn.JetStream.AccountInfo(ctx)
		return err
	})
}

func TestARefusedRequestNamesItsSubjectInAnyDomain(t *testing.T) {
	t.Parallel()
	for _, domain := range []string{"", "own", "other"} {
		conn := confined(t, "jetstream {domain: own}", `publish: ["nothing"]`, func(c *natsclient.Config) { c.Domain = domain })
		err := accountInfo(t, conn)
		wantError(t, err, "no permission to publish to $JS.", "API.INFO")
		if !errors.Is(err, nats.ErrPermissionViolation) || errors.Is(err, lifecycle.ErrUnavailable) {
			t.Errorf("%q: %v wraps the wrong errors", domain, err)
		}
	}
}

func TestARefusedInboxFailsEveryRequestUntilThePrefixIsSet(t *testing.T) {
	t.Parallel()
	const private = `subscribe: ["_INBOX_app.>"]`
	conn := confined(t, "", private, nil)
	for range 2 { // the server refuses it only once
		wantError(t, accountInfo(t, conn), "_INBOX.", "--nats.inbox-prefix")
	}
	must(t, accountInfo(t, confined(t, "", private, func(c *natsclient.Config) { c.InboxPrefix = "_INBOX_app" })))
}

func TestARefusalAffectsOnlyTheWorkThatNeedsIt(t *testing.T) {
	t.Parallel()
	conn := confined(t, "max_subscriptions: 1", `publish: {deny: ["a.b"]}, subscribe: {deny: ["c.d"]}`, nil)
	refusals := make(chan *natsclient.Refusal, 3)
	defer conn.OnRefusal(func(r *natsclient.Refusal) { refusals <- r })()
	must(t, conn.NATS.Publish("a.b", nil))
	for _, subject := range []string{"c.d", "allowed", "one.too.many"} {
		ok(conn.NATS.Subscribe(subject, func(*nats.Msg) {}))
	}
	publish, subscribe, limit := <-refusals, <-refusals, <-refusals
	wantError(t, limit, "max_subscriptions")
	for i, c := range []struct {
		refusal *natsclient.Refusal
		needs   natsclient.Needs
		want    bool
	}{
		{publish, natsclient.Needs{Publish: []string{"a.*"}}, true},
		{publish, natsclient.Needs{Publish: []string{">"}}, true},
		{publish, natsclient.Needs{Publish: []string{"a", "a.b.>"}, Subscribe: []string{"a.b"}}, false},
		{subscribe, natsclient.Needs{Subscribe: []string{"c.d"}}, true},
		{subscribe, natsclient.Needs{Publish: []string{"c.d"}, Inbox: true}, false},
		{limit, natsclient.Needs{Inbox: true}, true},
		{limit, natsclient.Needs{Publish: []string{">"}}, false},
	} {
		if got := c.refusal.Affects(c.needs); got != c.want {
			t.Errorf("%d: %v affects %+v: %v", i, c.refusal, c.needs, got)
		}
	}
}
