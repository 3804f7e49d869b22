package natsbus

import (
	"context"
	"fmt"

	"go.uber.org/zap"
)

const (
	// assumedQuota stands for the quota of an account that has none.
	assumedQuota = 4 << 30
	// maxTriesSize is ample for small records that are deleted with their messages.
	maxTriesSize = 64 << 20
	// minChosenSize is the size below which the bus gives up looking for room.
	minChosenSize = 64 << 10
)

// createWithSize creates a stream that has no MaxBytes in an account that requires one. The
// server reserves that much, so the stream takes a quarter of what is left of the quota. A
// stream that fills up refuses messages and loses none, and an operator can raise the limit.
func (s *stream) createWithSize(ctx context.Context, l *link) error {
	account, err := accountInfo(ctx, l)
	if err != nil {
		return err
	}
	config := s.wanted()
	tier, tiered := account.Tiers[fmt.Sprint("R", config.Replicas)]
	if !tiered {
		tier = account.Tier
	}
	free := int64(assumedQuota)
	if tier.Limits.MaxStore > 0 {
		free = tier.Limits.MaxStore - int64(tier.ReservedStore)
		if !tiered { // each copy counts
			free /= int64(config.Replicas)
		}
	}
	config.MaxBytes = max(free/4, minChosenSize)
	if s.Name == triesStream {
		config.MaxBytes = min(config.MaxBytes, maxTriesSize)
	}
	if tier.Limits.StoreMaxStreamBytes > 0 {
		config.MaxBytes = min(config.MaxBytes, tier.Limits.StoreMaxStreamBytes)
	}
	for {
		err := s.put(ctx, l, createStream, config)
		if err == nil {
			s.conn.Log.Info("the account requires a size for each stream, so one was chosen", zap.String("stream", s.Name), zap.Int64("maxBytes", config.MaxBytes))
		}
		// The servers may have less room than the account.
		if !hasCode(err, codeStorageFull, codeNoPeers) || config.MaxBytes/4 < minChosenSize {
			return err
		}
		config.MaxBytes /= 4
	}
}
