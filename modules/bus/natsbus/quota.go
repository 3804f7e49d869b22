package natsbus

import (
	"context"
	"math"
	"strconv"

	"github.com/nats-io/nats.go/jetstream"
)

// withInfo is call for work that needs a stream's present settings and state.
func (c *conn) withInfo(ctx context.Context, stream string, f func(context.Context, *link, *jetstream.StreamInfo) error) error {
	return c.call(ctx, func(ctx context.Context, l *link) error {
		info, err := c.streams[stream].lookUp(ctx, l)
		if err != nil {
			return err
		}
		return f(ctx, l, info)
	})
}

// storedHere reports whether the stream's only copy is on the embedded server. That is the one
// server whose quota this process can know, since NATS tells a client only its account's.
func (c *conn) storedHere(l *link, info *jetstream.StreamInfo) bool {
	_, embedded := c.client.StoreRoom()
	elsewhere := info.Cluster != nil && info.Cluster.Leader != l.NATS.ConnectedServerName()
	return embedded && !elsewhere && info.Config.Replicas <= 1
}

// quotaRoom is how many more bytes the stream can take under the quotas that are known: the
// account's, and the embedded server's.
func (c *conn) quotaRoom(ctx context.Context, l *link, info *jetstream.StreamInfo) (int64, error) {
	account, err := accountInfo(ctx, l)
	if err != nil {
		return 0, err
	}
	tier := account.Tier
	if len(account.Tiers) > 0 {
		tier = account.Tiers["R"+strconv.Itoa(info.Config.Replicas)]
		tier.Store /= uint64(max(info.Config.Replicas, 1)) // a tier's limit is for one replica
	}
	room := int64(math.MaxInt64)
	if tier.Limits.MaxStore >= 0 {
		room = tier.Limits.MaxStore - int64(tier.Store)
	}
	if serverRoom, known := c.client.StoreRoom(); known {
		room = min(room, serverRoom)
	}
	return room, nil
}
