package natsbus

import (
	"context"
	"errors"
	"testing"

	"github.com/nats-io/nats.go/jetstream"
	"go.uber.org/fx"

	"github.com/keelson/keelson/kernel"
	"github.com/keelson/keelson/kernel/kerneltest"
	"github.com/keelson/keelson/lifecycle"
	"github.com/keelson/keelson/modules/bus"
	"github.com/keelson/keelson/modules/internal/natstest"
	"github.com/keelson/keelson/modules/natsclient"
)

func TestARefusalStandsThoughTheConnectionBreaksAfterIt(t *testing.T) {
	t.Parallel()
	var c conn
	kerneltest.Start(t, natsclient.Module, kernel.Set("nats.url", natstest.Start(t).URL()), fx.Populate(&c.client))
	err := classify(c.try(t.Context(), 0, func(ctx context.Context, l *link) error {
		if err := l.NATS.ForceReconnect(); err != nil {
			return err
		}
		<-ctx.Done()
		return &jetstream.APIError{Code: 400, ErrorCode: codeSubjectHasMessage, Description: "wrong last sequence: 7"}
	}))
	if !errors.Is(err, bus.ErrExists) || errors.Is(err, lifecycle.ErrUnavailable) {
		t.Errorf("got %v, want only ErrExists", err)
	}
}
