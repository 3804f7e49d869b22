package natsbus

import (
	"context"
	"errors"

	"github.com/keelson/keelson/modules/bus"
	"github.com/keelson/keelson/modules/natsclient"
)

// startRelay has the bus relay a stream's due messages from now on.
func (c *conn) startRelay(stream string) {
	if _, started := c.delays.relaying.LoadOrStore(stream, true); !started {
		c.Relay(stream, bus.Spec{Name: relayPrefix + stream, Stream: delayedStream, Subject: delayedSubject(stream, dueToken)})
	}
}

// keepDelays looks for delayed messages that another process, or an earlier one, has stored.
// A user that may not look at their stream has none.
func (c *conn) keepDelays() {
	searches := map[string]*stuckSearch{}
	for live := true; live; live = sleep(c.ctx, keepEvery) {
		err := c.try(c.ctx, tryLimit, c.lookAtDelayed)
		if _, forbidden := errors.AsType[*natsclient.Refusal](err); forbidden && !c.delays.exists.Load() {
			return
		}
		if err != nil {
			continue
		}
		for _, s := range c.Streams {
			if !c.hasDelays(s.Name) {
				continue
			}
			c.delays.relaying.Delete(s.Name) // so that a relay that has given up is replaced
			c.startRelay(s.Name)
			if searches[s.Name] == nil {
				searches[s.Name] = &stuckSearch{conn: c, stream: s.Name}
			}
			searches[s.Name].advance()
		}
	}
	for _, search := range searches {
		search.report("")
	}
}

// hasDelays reports whether any process has delayed a message for the stream. Other programs in
// the account may have done so only for theirs.
func (c *conn) hasDelays(stream string) bool {
	if _, relaying := c.delays.relaying.Load(stream); relaying {
		return true
	}
	err := c.try(c.ctx, tryLimit, func(ctx context.Context, l *link) error {
		if _, err := consumerInfo(ctx, l, delayedStream, consumerName(relayPrefix+stream)); !gone(err) {
			return err
		}
		// A process that never reached the Workers phase, such as a command, has made no consumer.
		_, err := c.streams[delayedStream].firstFrom(ctx, l, delayedSubject(stream, ">"), 1)
		return err
	})
	return err == nil
}
