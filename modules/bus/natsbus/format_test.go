package natsbus_test

import (
	"archive/zip"
	"context"
	"errors"
	"fmt"
	"os"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/keelson/keelson/kernel"
	"github.com/keelson/keelson/modules/bus"
	"github.com/keelson/keelson/modules/bus/natsbus"
	"github.com/keelson/keelson/modules/internal/natstest"
	"github.com/keelson/keelson/modules/natsclient"
	"github.com/keelson/keelson/modules/natsserver"
)

// testdata/format1/write.go shows what the store holds.
func TestAStoreOfFormat1OpensWhole(t *testing.T) {
	t.Parallel()
	archive, err := zip.OpenReader("testdata/format1/store.zip")
	must(t, err)
	defer archive.Close()
	dir := t.TempDir()
	must(t, os.CopyFS(dir, archive))
	p := start(t, natsserver.Module, natsclient.Module, natsbus.Module, kernel.Set("nats.store-dir", dir),
		orders, bus.Stream(bus.StreamConfig{Name: "JOBS", Subjects: []string{"jobs.>"}, WorkQueue: true}))

	letters := func() (all []string) {
		for l, err := range p.DeadLetters(t.Context(), "") {
			must(t, err)
			all = append(all, fmt.Sprintf("%s %s id=%s %.8s/%d %v: %s", l.Subscription, l.Subject, l.ID, l.Data, len(l.Data), l.Header, l.Cause))
		}
		return all
	}
	if got, want := letters(), []string{
		"mailer orders.mail id=dead dead/4 map[Tenant:[acme]]: no stock",
		"mailer orders.mail id= xxxxxxxx/1048576 map[]: no stock",
		"printer jobs.print id=dead dead/4 map[Tenant:[acme]]: no stock",
	}; !slices.Equal(got, want) {
		t.Errorf("the dead letters are\n%s", strings.Join(got, "\n"))
	}

	got := make(chan string, 100)
	handler := bus.HandlerFunc(func(_ context.Context, m bus.Message) error {
		got <- fmt.Sprintf("%s %s id=%s %v attempt %d", m.Subject, m.Data, m.ID, m.Header, m.Attempt)
		if string(m.Data) == "retrying" {
			return errors.New("still not")
		}
		return nil
	})
	// Each retrying message has failed twice, so its next failure is its last.
	retry := bus.Retry(3, time.Hour, time.Hour)
	must(t, p.Subscribe(t.Context(), "mailer", "orders.mail", handler, retry))
	must(t, p.Subscribe(t.Context(), "printer", "jobs.*", handler, retry))
	must(t, p.Set("tenant", func(key string) (string, bus.Handler) { return "orders." + key, handler }, bus.InOrder()).Add(t.Context(), "a:b"))
	want := []string{
		"jobs.print retrying id=retrying map[Tenant:[acme]] attempt 3",
		"jobs.print waiting id=waiting map[Tenant:[acme]] attempt 1",
		"orders.a:b waiting id=waiting map[Tenant:[acme]] attempt 1",
		"orders.a:b waiting too id=waiting too map[Tenant:[acme]] attempt 1",
		"orders.mail retrying id=retrying map[Tenant:[acme]] attempt 3",
		"orders.mail waiting id=waiting map[Tenant:[acme]] attempt 1",
	}
	var handled []string
	for range want {
		handled = append(handled, receive(t, got))
	}
	slices.Sort(handled)
	if !slices.Equal(handled, want) {
		t.Errorf("the handlers got\n%s", strings.Join(handled, "\n"))
	}
	natstest.Eventually(t, "the stored failures to count", func() bool { return len(letters()) == 5 })
	if problems := p.problems(); strings.Contains(problems, "bus/missed") || strings.Contains(problems, "bus/recreated") || len(got) > 0 {
		t.Errorf("%d more messages came, and health says %q", len(got), problems)
	}
}
