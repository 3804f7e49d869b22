package eventlog_test

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"testing"

	"go.uber.org/zap"
	"go.uber.org/zap/zaptest/observer"

	"github.com/keelson/keelson/kernel"
	"github.com/keelson/keelson/modules/chain"
	"github.com/keelson/keelson/modules/chain/eventlog"
	"github.com/keelson/keelson/probes"
)

func TestChangesOfStateAreInfoAndPayloadsAreDebug(t *testing.T) {
	core, logs := observer.New(zap.DebugLevel)
	ctx, stop := context.WithCancel(t.Context())
	source := chain.SourceFunc[int](func(ctx context.Context, feed *chain.Feed[int]) error {
		feed.Raise(chain.Connected)
		return errors.Join(feed.Emit(ctx, 7), errors.New("lost"))
	})
	filter := chain.Plugin[int]{Name: "filter", Handle: func(e chain.Event[int], link *chain.Link[int]) {
		if e.Command != "" {
			link.Next(e)
		}
	}}
	last := chain.Plugin[int]{Name: "last", Handle: func(e chain.Event[int], _ *chain.Link[int]) {
		if e.Command == chain.Disconnected && e.DroppedBy == "" {
			stop()
		}
	}}
	c, err := chain.New("chain", chain.Config{}, probes.NewRegistry(), source, filter, eventlog.New[int](kernel.Logger{Logger: zap.New(core)}), last)
	if err != nil {
		t.Fatal(err)
	}
	if err := c.Run(ctx, func() {}); err != nil {
		t.Fatal(err)
	}

	var got []string
	for _, line := range logs.All()[:3] {
		got = append(got, fmt.Sprint(line.Level, " ", line.Message, " ", line.ContextMap()))
	}
	want := []string{
		"info chain connected map[command:connected connected:true warm:false]",
		"debug chain event map[connected:true droppedBy:filter payload:7 warm:false]",
		"info chain disconnected map[cause:lost command:disconnected connected:false warm:false]",
	}
	if !slices.Equal(got, want) {
		t.Errorf("logged %q\nwant   %q", got, want)
	}
}
