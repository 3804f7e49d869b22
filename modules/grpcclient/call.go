package grpcclient

import (
	"context"
	"fmt"
	"slices"
	"strings"
	"time"

	"google.golang.org/genproto/googleapis/rpc/errdetails"
	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/metadata"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/reflect/protoreflect"
	"google.golang.org/protobuf/reflect/protoregistry"
	"google.golang.org/protobuf/types/descriptorpb"

	"github.com/keelson/keelson/kernel/requestid"
	"github.com/keelson/keelson/lifecycle"
	"github.com/keelson/keelson/modules/internal/outbound"
	"github.com/keelson/keelson/modules/internal/relay"
	"github.com/keelson/keelson/modules/spans"
)

// Invoke makes a unary call. An error with the code Unavailable also wraps
// [lifecycle.ErrUnavailable], so a handler that returns it spends no attempt.
func (c *Client) Invoke(ctx context.Context, method string, request, reply any, opts ...grpc.CallOption) (err error) {
	ctx, cancel := outbound.WithDefaultDeadline(ctx, c.config.Current().Timeout)
	defer cancel()
	ctx, ended := c.observe(ctx, method)
	defer func() { ended(err) }()
	g, err := c.begin(ctx)
	if err != nil {
		return c.explain(relay.Unavailable(ctx, err))
	}
	defer g.calls.Done()

	invoke := func(ctx context.Context, method string, request, reply any, _ *grpc.ClientConn, opts ...grpc.CallOption) error {
		return g.conn.Invoke(ctx, method, request, reply, opts...)
	}
	for _, interceptor := range slices.Backward(c.unary) {
		next := invoke
		invoke = func(ctx context.Context, method string, request, reply any, conn *grpc.ClientConn, opts ...grpc.CallOption) error {
			return interceptor(ctx, method, request, reply, conn, next, opts...)
		}
	}
	for retry := 1; ; retry++ {
		err = invoke(ctx, method, request, reply, g.remote, opts...)
		if err == nil {
			c.budget.Succeeded()
			return nil
		}
		mayRetry := status.Code(err) == codes.Unavailable && retry <= g.config.Retries && g.config.isIdempotent(method)
		if !mayRetry || !c.budget.AwaitRetry(ctx, retry, retryDelay(err)) {
			return c.explain(err)
		}
		c.metrics.Retried()
	}
}

// NewStream opens a stream, which gets no default deadline and is never retried.
func (c *Client) NewStream(ctx context.Context, desc *grpc.StreamDesc, method string, opts ...grpc.CallOption) (grpc.ClientStream, error) {
	open := func(ctx context.Context, desc *grpc.StreamDesc, _ *grpc.ClientConn, method string, opts ...grpc.CallOption) (grpc.ClientStream, error) {
		ctx, ended := c.observe(ctx, method)
		g, err := c.begin(ctx)
		if err != nil {
			err = relay.Unavailable(ctx, err)
			ended(err)
			return nil, err
		}
		return relay.OpenStream(ctx, g.conn, desc, method, opts, func(err error) {
			ended(err)
			g.calls.Done()
		})
	}
	for _, interceptor := range slices.Backward(c.stream) {
		next := open
		open = func(ctx context.Context, desc *grpc.StreamDesc, conn *grpc.ClientConn, method string, opts ...grpc.CallOption) (grpc.ClientStream, error) {
			return interceptor(ctx, desc, conn, method, next, opts...)
		}
	}
	stream, err := open(ctx, desc, nil, method, opts...)
	return stream, c.explain(err)
}

// observe adds the request's id and trace to the metadata. The caller passes the call's result to ended.
func (c *Client) observe(ctx context.Context, method string) (_ context.Context, ended func(error)) {
	md, _ := metadata.FromOutgoingContext(ctx)
	md = metadata.Join(md)
	if id := requestid.From(ctx); id != "" && md[relay.RequestID] == nil {
		md.Set(relay.RequestID, id)
	}
	var span spans.Span
	if tracer := c.options.Tracer; tracer != nil {
		ctx, span = relay.StartSpan(ctx, tracer, method, spans.Client)
		tracer.Inject(ctx, relay.Carrier(md))
	}
	began := time.Now()
	return metadata.NewOutgoingContext(ctx, md), func(err error) {
		c.metrics.Ended(method, status.Code(err).String(), began)
		if span != nil {
			relay.EndSpan(span, spans.Client, status.Convert(err))
		}
	}
}

func (c Config) isIdempotent(fullMethod string) bool {
	service, method, _ := strings.Cut(strings.TrimPrefix(fullMethod, "/"), "/")
	listed := slices.ContainsFunc(c.Idempotent, func(entry string) bool {
		entry = strings.TrimPrefix(entry, "/")
		return entry == service+"/"+method || entry == service+"/*"
	})
	descriptor, err := protoregistry.GlobalFiles.FindDescriptorByName(protoreflect.FullName(service + "." + method))
	if listed || err != nil {
		return listed
	}
	options, _ := descriptor.Options().(*descriptorpb.MethodOptions)
	return options.GetIdempotencyLevel() != descriptorpb.MethodOptions_IDEMPOTENCY_UNKNOWN
}

// retryDelay is how long the server has asked the client to wait.
func retryDelay(err error) time.Duration {
	for _, detail := range status.Convert(err).Details() {
		if info, ok := detail.(*errdetails.RetryInfo); ok {
			return info.GetRetryDelay().AsDuration()
		}
	}
	return 0
}

// explain leaves every error as it is, except one with the code Unavailable.
func (c *Client) explain(err error) error {
	if status.Code(err) != codes.Unavailable {
		return err
	}
	cause := status.Convert(err)
	public := cause.Proto()
	public.Message = c.name + " is unavailable"
	return fmt.Errorf("%w: %s", unavailableError{status.FromProto(public)}, cause.Message())
}

// unavailableError has no address in its status. A method that returns a client's error sends
// that status to its own caller, and the text around it only to the log.
type unavailableError struct{ status *status.Status }

func (e unavailableError) Error() string              { return e.status.Message() }
func (e unavailableError) GRPCStatus() *status.Status { return e.status }
func (e unavailableError) Unwrap() error              { return lifecycle.ErrUnavailable }
