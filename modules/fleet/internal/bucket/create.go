package bucket

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"slices"

	"github.com/nats-io/nats.go/jetstream"
)

const (
	codeStreamLimit jetstream.ErrorCode = 10027
	// codeMaxBytesRequired is the answer of an account that wants a size for each stream.
	codeMaxBytesRequired jetstream.ErrorCode = 10113

	// clockStream has no messages. It tells the broker's time before a bucket is made, and its
	// metadata outlasts a bucket that is deleted.
	clockStream = "KEELSON_CLOCK"
	// metadataMade and a bucket's name is a key of clockStream's, once that bucket has been made.
	metadataMade = "keelson.made."
	// metadataRemade is a key of a bucket that is not the first of its name.
	metadataRemade = "keelson.remade"
)

// create makes the bucket's stream itself, because the key-value API cannot set the first
// revision. That is the broker's time in microseconds, so revisions go on growing if the
// bucket is deleted and made again. Direct gets stay off, so that the leader answers each read.
func (c *Copy) create(ctx context.Context, js jetstream.JetStream) (jetstream.Stream, error) {
	clock, err := js.Stream(ctx, clockStream)
	if errors.Is(err, jetstream.ErrStreamNotFound) {
		clock, err = createStream(ctx, js, jetstream.StreamConfig{Name: clockStream, Replicas: c.nats.Replicas()}, 1024)
	}
	if err != nil {
		return nil, fmt.Errorf("read the broker's time: %w", err)
	}
	info := clock.CachedInfo()
	config := jetstream.StreamConfig{
		Name: c.streamName(), Subjects: []string{"$KV." + c.Bucket + ".>"}, FirstSeq: uint64(max(info.TimeStamp.UnixMicro(), 1)),
		MaxMsgsPerSubject: 1, Discard: jetstream.DiscardNew, AllowRollup: true, DenyDelete: true, Replicas: c.nats.Replicas(),
	}
	made := metadataMade + c.Bucket
	if info.Config.Metadata[made] != "" {
		config.Metadata = map[string]string{metadataRemade: "true"}
	}
	stream, err := createStream(ctx, js, config, c.MaxBytes)
	if hasCode(err, codeStreamLimit) { // the bucket matters more
		_ = js.DeleteStream(ctx, clockStream) // if that fails, so does the next step
		return createStream(ctx, js, config, c.MaxBytes)
	}
	if err == nil && c.Remade != nil && config.Metadata == nil {
		update := info.Config
		update.Metadata = map[string]string{made: "true"}
		maps.Copy(update.Metadata, info.Config.Metadata)
		_, _ = js.UpdateStream(ctx, update) // the bucket works without it
	}
	return stream, err
}

func createStream(ctx context.Context, js jetstream.JetStream, config jetstream.StreamConfig, maxBytes int64) (jetstream.Stream, error) {
	stream, err := js.CreateStream(ctx, config)
	if hasCode(err, codeMaxBytesRequired) {
		config.MaxBytes = maxBytes
		stream, err = js.CreateStream(ctx, config)
	}
	// Another replica may have been quicker. The account's limit then counts its stream against this one.
	if hasCode(err, jetstream.JSErrCodeStreamNameInUse, codeStreamLimit) {
		found, lookErr := js.Stream(ctx, config.Name)
		if lookErr == nil || !hasCode(err, codeStreamLimit) {
			return found, lookErr
		}
	}
	return stream, err
}

func hasCode(err error, codes ...jetstream.ErrorCode) bool {
	apiErr, ok := errors.AsType[*jetstream.APIError](err)
	return ok && slices.Contains(codes, apiErr.ErrorCode)
}
