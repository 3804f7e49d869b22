package natsbus

import (
	"context"

	"github.com/nats-io/nats.go/jetstream"

	"github.com/keelson/keelson/modules/natsclient"
)

// This file has the bus's requests to the JetStream API. A server does not answer a request
// that the user has no permission for, so each names its subject, and fails as soon as the
// connection reports that subject as refused.

// request calls f, which sends requests on these subjects under "$JS.API.".
func request[T any](ctx context.Context, l *link, f func(context.Context) (T, error), subjects ...string) (result T, err error) {
	var needs natsclient.Needs
	for _, subject := range subjects {
		needs.Publish = append(needs.Publish, jetstream.DefaultAPIPrefix+subject)
	}
	err = l.WhilePermitted(ctx, needs, func(ctx context.Context) (err error) {
		result, err = f(ctx)
		return err
	})
	return result, err
}

func accountInfo(ctx context.Context, l *link) (*jetstream.AccountInfo, error) {
	return request(ctx, l, l.JetStream.AccountInfo, "INFO")
}

func lookUpStream(ctx context.Context, l *link, name string) (jetstream.Stream, error) {
	return request(ctx, l, func(ctx context.Context) (jetstream.Stream, error) {
		return l.JetStream.Stream(ctx, name)
	}, "STREAM.INFO."+name)
}

func createStream(ctx context.Context, l *link, config jetstream.StreamConfig) (jetstream.Stream, error) {
	return request(ctx, l, func(ctx context.Context) (jetstream.Stream, error) {
		return l.JetStream.CreateStream(ctx, config)
	}, "STREAM.CREATE."+config.Name)
}

func updateStream(ctx context.Context, l *link, config jetstream.StreamConfig) (jetstream.Stream, error) {
	return request(ctx, l, func(ctx context.Context) (jetstream.Stream, error) {
		return l.JetStream.UpdateStream(ctx, config)
	}, "STREAM.UPDATE."+config.Name)
}

func consumerInfo(ctx context.Context, l *link, stream, name string) (*jetstream.ConsumerInfo, error) {
	return infoOf(request(ctx, l, func(ctx context.Context) (jetstream.Consumer, error) {
		return l.JetStream.Consumer(ctx, stream, name)
	}, "CONSUMER.INFO."+stream+"."+name))
}

// createConsumer fails with [jetstream.ErrConsumerExists] if the name has another
// configuration. Of several callers, the server lets exactly one succeed.
func createConsumer(ctx context.Context, l *link, stream string, config jetstream.ConsumerConfig) (*jetstream.ConsumerInfo, error) {
	return putConsumer(ctx, l, l.JetStream.CreateConsumer, stream, config)
}

func updateConsumer(ctx context.Context, l *link, stream string, config jetstream.ConsumerConfig) (*jetstream.ConsumerInfo, error) {
	return putConsumer(ctx, l, l.JetStream.UpdateConsumer, stream, config)
}

func putConsumer(ctx context.Context, l *link, put func(context.Context, string, jetstream.ConsumerConfig) (jetstream.Consumer, error),
	stream string, config jetstream.ConsumerConfig,
) (*jetstream.ConsumerInfo, error) {
	subject := "CONSUMER.CREATE." + stream + "." + config.Durable // nats.go appends the filter if there is exactly one
	return infoOf(request(ctx, l, func(ctx context.Context) (jetstream.Consumer, error) {
		return put(ctx, stream, config)
	}, subject, subject+".>"))
}

func infoOf(consumer jetstream.Consumer, err error) (*jetstream.ConsumerInfo, error) {
	if err != nil {
		return nil, err
	}
	return consumer.CachedInfo(), nil
}

// deleteConsumer succeeds if there is no such consumer.
func deleteConsumer(ctx context.Context, l *link, stream, name string) error {
	_, err := request(ctx, l, func(ctx context.Context) (struct{}, error) {
		return struct{}{}, l.JetStream.DeleteConsumer(ctx, stream, name)
	}, "CONSUMER.DELETE."+stream+"."+name)
	if gone(err) {
		return nil
	}
	return err
}

// rewindConsumer has a consumer forget what it has delivered, and start from the stream's first message.
func rewindConsumer(ctx context.Context, l *link, stream, name string) error {
	_, err := request(ctx, l, func(ctx context.Context) (*jetstream.ConsumerResetResponse, error) {
		return l.JetStream.ResetConsumerToSequence(ctx, stream, name, 1)
	}, "CONSUMER.RESET."+stream+"."+name)
	return err
}

func consumerNames(ctx context.Context, l *link, stream jetstream.Stream) ([]string, error) {
	return request(ctx, l, func(ctx context.Context) ([]string, error) {
		var names []string
		lister := stream.ConsumerNames(ctx)
		for name := range lister.Name() {
			names = append(names, name)
		}
		return names, lister.Err()
	}, "CONSUMER.NAMES."+stream.CachedInfo().Config.Name)
}

// keepConsumer restarts the time after which the server deletes an inactive consumer. It
// does so with a pull, which writes nothing to the server's disk.
func keepConsumer(ctx context.Context, l *link, stream, name string) error {
	subject := "CONSUMER.MSG.NEXT." + stream + "." + name
	_, err := request(ctx, l, func(ctx context.Context) (any, error) {
		return l.NATS.RequestWithContext(ctx, l.APIPrefix()+subject, []byte(`{"batch":1,"no_wait":true}`))
	}, subject)
	return err
}
