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

	"github.com/keelson/keelson/modules/chain"
	"github.com/keelson/keelson/modules/natsclient"
)

// Entry is a key's new value, or its removal.
type Entry struct {
	Key      string
	Value    []byte
	Revision uint64
	Time     time.Time
	Deleted  bool // it was deleted or purged, or expired and left a marker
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
	Bucket string `help:"key-value bucket to watch"`
	Keys   string `help:"keys to watch, with NATS wildcards; empty means all"`
	Create bool   `help:"create the bucket whenever it does not exist"`
}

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
	return nil
}

// Source is a [chain.Source] of [Entry].
type Source struct {
	client *natsclient.Client
	config Config
}

// New returns a source that has opened nothing.
func New(client *natsclient.Client, config Config) (*Source, error) {
	if err := config.Validate(); err != nil {
		return nil, fmt.Errorf("kvsource: %w", err)
	}
	config.Keys = cmp.Or(config.Keys, ">")
	return &Source{client, config}, nil
}

// Stream waits for the broker, and then watches until that, the bucket or the watch
// is lost. It sweeps again whenever a plugin turns the chain cold.
func (s *Source) Stream(ctx context.Context, feed *chain.Feed[Entry]) error {
	feed.SetPing(s.ping)
	err := s.client.WhileConnected(ctx, func(ctx context.Context, conn *natsclient.Conn) error {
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
	return fmt.Errorf("bucket %s: %w", s.config.Bucket, err)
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
	_, err = js.CreateKeyValue(ctx, jetstream.KeyValueConfig{Bucket: s.config.Bucket, Replicas: s.client.Replicas()})
	if errors.Is(err, jetstream.ErrBucketExists) { // someone else was quicker
		return nil
	}
	return err
}
