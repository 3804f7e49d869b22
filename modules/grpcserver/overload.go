package grpcserver

import (
	"context"
	"errors"
	"time"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/proto"

	"github.com/keelson/keelson/kernel/config"
	"github.com/keelson/keelson/modules/overload"
)

// connectionWindow bounds only the bytes on their way, since grpc-go renews a connection's
// window as they arrive. It is the most to which grpc-go would raise that window itself.
const connectionWindow = 16 << 20

// withoutOverload leaves out the keys that take effect without a restart.
func withoutOverload(live *config.Live[Config]) *config.Live[Config] {
	return config.Derive(live, func(c Config) Config {
		c.Overload = overload.Config{}
		return c
	})
}

// admit comes before every interceptor, and before the request is read. Health calls always
// pass. So do calls from inside the process, which are part of work that has been admitted.
func (c *call) admit() error {
	if c.origin != nil || c.method.probe {
		return nil
	}
	route := c.method.route.Load()
	if route == nil {
		route = c.gen.server.limiter.Route(c.method.name)
		c.method.route.Store(route)
	}
	if c.stream != nil {
		return refusalStatus(c.admission.AdmitStream(c.Context, route))
	}
	return refusalStatus(c.admission.Admit(c.Context, route))
}

var errOverloaded = status.Error(codes.Unavailable, overload.ErrOverloaded.Error())

func refusalStatus(err error) error {
	if errors.Is(err, overload.ErrOverloaded) {
		return errOverloaded
	}
	return status.FromContextError(err).Err()
}

// overloadCall is the call that [overload.Exempt] applies to. For a REST call, that is the
// HTTP request.
func (c *call) overloadCall() any {
	if c.origin != nil {
		return c.origin.ctx.Value(overload.ContextKey{})
	}
	return &c.admission
}

func (c *call) applyDefaultDeadline() context.CancelFunc {
	if c.origin != nil || c.method.probe {
		return func() {}
	}
	var cancel context.CancelFunc
	c.Context, cancel = c.gen.server.limiter.WithDefaultDeadline(c.Context)
	return cancel
}

// readUnaryRequest counts a compressed request for its full size, which only decoding it tells.
func (c *call) readUnaryRequest(read func(any) error, into any) error {
	err := c.readRequest(read, into)
	message, isProto := into.(proto.Message)
	if err != nil || !c.compressed || !isProto {
		return err
	}
	cfg, size := &c.gen.config, int64(proto.Size(message))
	c.admission.Release() // the compressed bytes are gone
	return refusalStatus(c.admission.Reserve(overload.Request{Read: size, Size: size, MaxSize: int64(cfg.MaxRequestSize), Timeout: cfg.ReadTimeout, Unpacked: true}))
}

// readRequest waits for a call's only request, but not for ever.
func (c *call) readRequest(read func(any) error, into any) error {
	if c.origin == nil {
		c.gen.arrivals.add(c, time.Now())
		defer c.gen.arrivals.remove(c)
	}
	return c.readMessage(read, into)
}

// readMessage reserves memory for the next message if that is large, and then reads it.
// Until the read begins, flow control keeps all but the first bytes with the client.
func (c *call) readMessage(read func(any) error, into any) error {
	cfg := &c.gen.config
	size := c.nextMessageSize()
	if size <= overload.SmallRequest || size > int64(cfg.MaxRequestSize) { // grpc-go refuses that unread
		return read(into)
	}
	c.gen.arrivals.remove(c) // the wait for memory is not the client's fault
	err := refusalStatus(c.admission.Reserve(overload.Request{Read: size, Size: size, MaxSize: int64(cfg.MaxRequestSize), Timeout: cfg.ReadTimeout}))
	if c.method.probe {
		err = status.Error(codes.ResourceExhausted, "the health request is too large")
	}
	if err != nil {
		c.abort(err) // as grpc-go ends a call whose message it cannot read
		return err
	}
	c.gen.arrivals.add(c, time.Now())
	defer c.gen.arrivals.remove(c)
	return read(into)
}
