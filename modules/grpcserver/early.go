package grpcserver

import (
	"context"
	"reflect"
	"time"

	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/tap"
)

// newServerThatRefusesEarly refuses the bulk of an overload as each call's headers are read,
// before the call has a goroutine. grpc-go allows a server only one such hook, and panics at
// a second, so a program that has its own among its raw options keeps that.
func (g *generation) newServerThatRefusesEarly(transport ...grpc.ServerOption) (server *grpc.Server) {
	defer func() {
		if recover() != nil { // a panic with another cause happens again
			server = g.newServer(transport...)
		}
	}()
	return g.newServer(append(transport, grpc.InTapHandle(g.refuseEarly))...)
}

func (g *generation) refuseEarly(ctx context.Context, info *tap.Info) (context.Context, error) {
	if !g.server.limiter.Shedding() {
		return ctx, nil
	}
	m := g.catalog.methods[info.FullMethodName]
	if m == nil {
		return ctx, nil
	}
	route := m.route.Load()
	if route == nil || !canBeLeftUncancelled(ctx) || !route.RefuseEarly() {
		return ctx, nil
	}
	stopDeadlineTimer(ctx)
	if metrics := g.server.metrics; metrics != nil {
		metrics.observe(m, codes.Unavailable, 0)
	}
	return ctx, errOverloaded
}

// canBeLeftUncancelled reports whether nothing but its timer refers to the context that the hook
// is given. grpc-go does not cancel the context of a call that the hook refuses. If a stats
// handler has given the connection a context that can end, that would keep every such call in memory.
func canBeLeftUncancelled(ctx context.Context) bool {
	ofConnection := parentOf(parentOf(ctx)) // the metadata wraps the call's own
	return ofConnection != nil && ofConnection.Done() == nil
}

// stopDeadlineTimer frees the context of a call that the hook refuses. Its timer would keep it
// in memory until the deadline, which the client chooses.
func stopDeadlineTimer(ctx context.Context) {
	// A timer that is about to fire clears the field itself, under a lock that is out of reach.
	if deadline, has := ctx.Deadline(); !has || time.Until(deadline) < time.Second {
		return
	}
	withDeadline := reflect.Indirect(reflect.ValueOf(parentOf(ctx)))
	if withDeadline.Kind() != reflect.Struct {
		return
	}
	for i := range withDeadline.NumField() {
		if field := withDeadline.Field(i); field.Type() == reflect.TypeFor[*time.Timer]() && !field.IsNil() {
			(*time.Timer)(field.UnsafePointer()).Stop()
		}
	}
}

// parentOf returns the context that one of the standard library's embeds, or nil.
func parentOf(ctx context.Context) context.Context {
	field := reflect.Indirect(reflect.ValueOf(ctx))
	for field.Kind() == reflect.Struct && field.NumField() > 0 {
		field = field.Field(0)
	}
	if field.Kind() != reflect.Interface || !field.CanInterface() {
		return nil
	}
	parent, _ := field.Interface().(context.Context)
	return parent
}
