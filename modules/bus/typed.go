package bus

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"

	"google.golang.org/protobuf/proto"
)

// PublishJSON is [Bus.Publish] for v as JSON.
func (b *Bus) PublishJSON(ctx context.Context, subject string, v any, opts ...PublishOption) error {
	return jsonCodec().publish(ctx, b, subject, v, opts)
}

// PublishProto is [Bus.Publish] for v in protobuf's binary form.
func (b *Bus) PublishProto(ctx context.Context, subject string, v proto.Message, opts ...PublishOption) error {
	return protoCodec().publish(ctx, b, subject, v, opts)
}

// RequestJSON is [Bus.Request] in JSON. It decodes the answer into answer.
func (b *Bus) RequestJSON(ctx context.Context, subject string, request, answer any, opts ...PublishOption) error {
	return jsonCodec().request(ctx, b, subject, request, answer, opts)
}

// RequestProto is [Bus.Request] in protobuf. It decodes the answer into answer.
func (b *Bus) RequestProto(ctx context.Context, subject string, request, answer proto.Message, opts ...PublishOption) error {
	return protoCodec().request(ctx, b, subject, request, answer, opts)
}

// JSON returns a handler that decodes each message for f. One that does not decode
// is a [Permanent] failure.
func JSON[T any](f func(ctx context.Context, v T, m Message) error) Handler {
	return decoding(decodeJSON[T], f)
}

// Proto is [JSON] for protobuf. T is a pointer to a generated type.
func Proto[T proto.Message](f func(ctx context.Context, v T, m Message) error) Handler {
	return decoding(decodeProto[T], f)
}

// Reply returns a handler that answers each request with what f returns. The
// requester gets the text of an error as a [*ReplyError].
func Reply(f func(ctx context.Context, m Message) ([]byte, error)) Handler {
	return replying(nil, f)
}

// ReplyJSON is [Reply] for requests and answers in JSON.
func ReplyJSON[In, Out any](f func(ctx context.Context, request In) (Out, error)) Handler {
	return replyingTyped(jsonCodec(), decodeJSON[In], func(ctx context.Context, in In) (any, error) { return f(ctx, in) })
}

// ReplyProto is [Reply] for requests and answers in protobuf.
func ReplyProto[In, Out proto.Message](f func(ctx context.Context, request In) (Out, error)) Handler {
	return replyingTyped(protoCodec(), decodeProto[In], func(ctx context.Context, in In) (proto.Message, error) { return f(ctx, in) })
}

type codec[V any] struct {
	contentType string
	marshal     func(V) ([]byte, error)
	unmarshal   func([]byte, V) error
}

func jsonCodec() codec[any] { return codec[any]{"application/json", json.Marshal, json.Unmarshal} }

func protoCodec() codec[proto.Message] {
	return codec[proto.Message]{"application/protobuf", proto.Marshal, proto.Unmarshal}
}

// label goes before the caller's options, which may replace it.
func (c codec[V]) label(opts []PublishOption) []PublishOption {
	return append([]PublishOption{WithHeader("Content-Type", c.contentType)}, opts...)
}

func (c codec[V]) encode(v V) ([]byte, error) {
	data, err := c.marshal(v)
	if err != nil {
		return nil, fmt.Errorf("bus: encoding %T: %w", v, err)
	}
	return data, nil
}

func (c codec[V]) decode(data []byte, into V) error {
	if err := c.unmarshal(data, into); err != nil {
		return fmt.Errorf("bus: decoding %T: %w", into, err)
	}
	return nil
}

func (c codec[V]) publish(ctx context.Context, b *Bus, subject string, v V, opts []PublishOption) error {
	data, err := c.encode(v)
	if err != nil {
		return err
	}
	return b.Publish(ctx, subject, data, c.label(opts)...)
}

func (c codec[V]) request(ctx context.Context, b *Bus, subject string, request, answer V, opts []PublishOption) error {
	data, err := c.encode(request)
	if err != nil {
		return err
	}
	m, err := b.Request(ctx, subject, data, c.label(opts)...)
	if err != nil {
		return err
	}
	return c.decode(m.Data, answer)
}

func decodeJSON[T any](data []byte) (v T, err error) {
	err = jsonCodec().decode(data, &v)
	return v, Permanent(err)
}

func decodeProto[T proto.Message](data []byte) (v T, err error) {
	v, _ = v.ProtoReflect().Type().New().Interface().(T)
	return v, Permanent(protoCodec().decode(data, v))
}

func decoding[T any](decode func([]byte) (T, error), f func(context.Context, T, Message) error) Handler {
	return HandlerFunc(func(ctx context.Context, m Message) error {
		v, err := decode(m.Data)
		if err != nil {
			return err
		}
		return f(ctx, v, m)
	})
}

func replyingTyped[In, V any](c codec[V], decode func([]byte) (In, error), f func(context.Context, In) (V, error)) Handler {
	return replying(c.label(nil), func(ctx context.Context, m Message) ([]byte, error) {
		in, err := decode(m.Data)
		if err != nil {
			return nil, err
		}
		out, err := f(ctx, in)
		if err != nil {
			return nil, err
		}
		return c.encode(out)
	})
}

func replying(opts []PublishOption, f func(context.Context, Message) ([]byte, error)) Handler {
	return HandlerFunc(func(ctx context.Context, m Message) (err error) {
		err = errors.New("panic") // what the requester is told if f never returns
		defer func() {
			if err != nil && m.ReplyTo != "" {
				err = errors.Join(err, m.respond(ctx, Message{Subject: m.ReplyTo}, err))
			}
		}()
		data, failure := f(ctx, m)
		if failure != nil || m.ReplyTo == "" {
			return failure
		}
		return m.Respond(ctx, data, opts...)
	})
}
