// Package kvsource is a chain source that watches a JetStream key-value bucket.
//
// Each connection begins with a sweep of the latest entry of every key, and goes on
// with the changes. Whatever might have cost it a change ends the connection, so the
// next sweep puts that right.
package kvsource

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"regexp"
	"time"

	"github.com/nats-io/nats.go/jetstream"

	"github.com/keelson/keelson/kernel/config"
	"github.com/keelson/keelson/modules/chain"
	"github.com/keelson/keelson/modules/natsclient"
)

// Entry is a key's new value, or its removal.
type Entry struct {
	Key      string
	Value    []byte
	Revision uint64
	Time     time.Time
	// Deleted says that the key was deleted or purged, or has expired. If that left no
	// marker in the bucket, Revision is that of the latest entry before it.
	Deleted bool
}

// String leaves the value out, so that logs do.
func (e Entry) String() string {
	if e.Deleted {
		return fmt.Sprintf("%s@%d deleted", e.Key, e.Revision)
	}
	return fmt.Sprintf("%s@%d (%d bytes)", e.Key, e.Revision, len(e.Value))
}

// Config says what to watch.
type Config struct {
	Bucket   string      `help:"key-value bucket to watch"`
	Keys     string      `help:"keys to watch, with NATS wildcards; empty means all"`
	Create   bool        `help:"create the bucket whenever it does not exist"`
	MaxBytes config.Size `help:"size limit of a bucket that is created; 0 means none, or up to 64MiB where the account requires one"`
}

var errMaxBytesRequired = &jetstream.APIError{ErrorCode: 10113}

var (
	bucketPattern = regexp.MustCompile(`^[\w-]+$`)
	keysPattern   = regexp.MustCompile(`^(([\w/=-]+|\*)\.)*([\w/=-]+|\*|>)$`)
)

// Validate refuses what NATS would.
func (c Config) Validate() error {
	if !bucketPattern.MatchString(c.Bucket) {
		return fmt.Errorf("bucket must be letters, digits, - and _, and is %q", c.Bucket)
	}
	if c.Keys != "" && !keysPattern.MatchString(c.Keys) {
		return fmt.Errorf("keys must be a key, in which * may stand for a token and > for the rest, and is %q", c.Keys)
	}
	if c.MaxBytes < 0 {
		return fmt.Errorf("max-bytes must not be negative, and is %v", c.MaxBytes)
	}
	return nil
}

// Source is a [chain.Source] of [Entry].
type Source struct {
	client *natsclient.Client
	config Config
}

// New returns a source that has opened nothing.
func New(client *natsclient.Client, cfg Config) (*Source, error) {
	if err := cfg.Validate(); err != nil {
		return nil, fmt.Errorf("kvsource: %w", err)
	}
	cfg.Keys = cmp.Or(cfg.Keys, ">")
	return &Source{client, cfg}, nil
}

// Stream waits for the broker, and then watches until that, the bucket or the watch
// is lost. It sweeps again whenever a plugin turns the chain cold.
func (s *Source) Stream(ctx context.Context, feed *chain.Feed[Entry]) error {
	feed.SetPing(s.ping)
	err := s.client.WhileConnected(ctx, func(ctx context.Context, conn *natsclient.Conn) error {
		return conn.WhilePermitted(ctx, s.needs(), func(ctx context.Context) error {
			if err := s.findBucket(ctx, conn.JetStream); err != nil {
				return err
			}
			for {
				if err := s.watch(ctx, conn, feed); err != nil {
					return err
				}
				feed.Raise(chain.Cold)
			}
		})
	})
	return fmt.Errorf("bucket %s: %w", s.config.Bucket, err)
}

func (s *Source) streamName() string { return "KV_" + s.config.Bucket }

// needs leaves out the deletion of the consumer, which expires by itself.
func (s *Source) needs() natsclient.Needs {
	stream := s.streamName()
	needs := natsclient.Needs{Inbox: true, Publish: []string{
		"$JS.API.STREAM.INFO." + stream,
		"$JS.API.CONSUMER.CREATE." + stream + ".>",
		"$JS.API.CONSUMER.INFO." + stream + ".*",
		"$JS.API.CONSUMER.MSG.NEXT." + stream + ".*",
	}}
	if s.config.Create {
		needs.Publish = append(needs.Publish, "$JS.API.INFO", "$JS.API.STREAM.CREATE."+stream)
	}
	return needs
}

func (s *Source) ping(ctx context.Context) error {
	return s.client.Use(ctx, func(conn *natsclient.Conn) error {
		_, err := conn.JetStream.KeyValue(ctx, s.config.Bucket)
		return err
	})
}

func (s *Source) findBucket(ctx context.Context, js jetstream.JetStream) error {
	_, err := js.KeyValue(ctx, s.config.Bucket)
	if !s.config.Create || !errors.Is(err, jetstream.ErrBucketNotFound) {
		return err
	}
	bucket := jetstream.KeyValueConfig{Bucket: s.config.Bucket, Replicas: s.client.Replicas(), MaxBytes: int64(s.config.MaxBytes)}
	_, err = js.CreateKeyValue(ctx, bucket)
	if errors.Is(err, errMaxBytesRequired) {
		bucket.MaxBytes = requiredSize(ctx, js, bucket.Replicas)
		_, err = js.CreateKeyValue(ctx, bucket)
	}
	if errors.Is(err, jetstream.ErrBucketExists) { // someone else was quicker
		return nil
	}
	return err
}

// requiredSize chooses a bucket's size in an account that requires one. The account
// reserves all of it, so it leaves most of a small account to other streams.
func requiredSize(ctx context.Context, js jetstream.JetStream, replicas int) int64 {
	size := int64(64 << 20)
	account, err := js.AccountInfo(ctx)
	if err != nil {
		return size
	}
	limits := account.Limits
	if tier, ok := account.Tiers[fmt.Sprint("R", replicas)]; ok {
		limits = tier.Limits
	}
	for _, limit := range []int64{limits.StoreMaxStreamBytes, limits.MaxStore / 8 / int64(replicas)} {
		if limit > 0 {
			size = min(size, limit)
		}
	}
	return size
}
