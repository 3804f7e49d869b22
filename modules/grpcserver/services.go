package grpcserver

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"reflect"
	"slices"
	"strings"
	"sync/atomic"

	"google.golang.org/grpc"
	"google.golang.org/grpc/reflection"

	"github.com/keelson/keelson/modules/overload"
)

// service is one registration, which every generation replays.
type service struct {
	desc *grpc.ServiceDesc
	impl any
	by   string
}

// method is what the server keeps for one method, across generations.
type method struct {
	name     string
	impl     any
	unary    grpc.MethodHandler // nil for a stream
	probe    bool               // health: not intercepted, traced or logged
	endless  bool               // reflection: a drain does not wait for it
	inFlight atomic.Int64
	route    atomic.Pointer[overload.Route] // nil until its first call from a socket
	series   seriesByCode
}

// catalog is the services of a server, and their methods by full name.
type catalog struct {
	services []service
	methods  map[string]*method
}

// RegisterService makes the server a [grpc.ServiceRegistrar], for the generated
// Register functions. They cannot return an error, so a mistake fails the start.
func (s *Server) RegisterService(desc *grpc.ServiceDesc, impl any) {
	s.configure(func() {
		s.mistakes = errors.Join(s.mistakes, s.catalog.add(service{desc, impl, fmt.Sprintf("%T", impl)}, func(*method) {}))
		s.health.addService(desc.ServiceName)
	})
}

// add refuses what would make grpc-go exit the process.
func (c *catalog) add(svc service, mark func(*method)) error {
	name := svc.desc.ServiceName
	if i := slices.IndexFunc(c.services, func(other service) bool { return other.desc.ServiceName == name }); i >= 0 {
		return fmt.Errorf("the service %s is registered twice: by %s and by %s", name, c.services[i].by, svc.by)
	}
	if svc.impl != nil {
		if want := reflect.TypeOf(svc.desc.HandlerType).Elem(); !reflect.TypeOf(svc.impl).Implements(want) {
			return fmt.Errorf("%s is not a %v", svc.by, want)
		}
	}
	c.services = append(c.services, svc)
	addMethod := func(short string, unary grpc.MethodHandler) {
		m := &method{name: "/" + name + "/" + short, impl: svc.impl, unary: unary}
		mark(m)
		c.methods[m.name] = m
	}
	for _, m := range svc.desc.Methods {
		addMethod(m.MethodName, m.Handler)
	}
	for _, m := range svc.desc.Streams {
		addMethod(m.StreamName, nil)
	}
	return nil
}

// withReflection returns a copy that also has the reflection services.
func (c *catalog) withReflection() (*catalog, error) {
	own := &builtIn{
		catalog: &catalog{slices.Clone(c.services), maps.Clone(c.methods)},
		mark:    func(m *method) { m.endless = true },
	}
	reflection.Register(own)
	return own.catalog, own.mistakes
}

// inFlight names the methods that have a call in flight.
func (c *catalog) inFlight() string {
	var names []string
	for name, m := range c.methods {
		if m.inFlight.Load() > 0 {
			names = append(names, name)
		}
	}
	slices.Sort(names)
	return strings.Join(names, ", ")
}

// builtIn registers the server's own services.
type builtIn struct {
	catalog  *catalog
	mark     func(*method)
	mistakes error
}

func (b *builtIn) RegisterService(desc *grpc.ServiceDesc, impl any) {
	b.mistakes = errors.Join(b.mistakes, b.catalog.add(service{desc, impl, "grpcserver itself"}, b.mark))
}

// GetServiceInfo gives reflection the names of the services, which is all that it reads.
func (b *builtIn) GetServiceInfo() map[string]grpc.ServiceInfo {
	all := map[string]grpc.ServiceInfo{}
	for _, svc := range b.catalog.services {
		all[svc.desc.ServiceName] = grpc.ServiceInfo{Metadata: svc.desc.Metadata}
	}
	return all
}

// replay registers every service with a new grpc.Server.
func (g *generation) replay(into *grpc.Server) {
	for _, svc := range g.catalog.services {
		desc := *svc.desc
		desc.Methods, desc.Streams = slices.Clone(desc.Methods), slices.Clone(desc.Streams)
		find := func(short string) *method { return g.catalog.methods["/"+desc.ServiceName+"/"+short] }
		for i, d := range desc.Methods {
			m := find(d.MethodName)
			desc.Methods[i].Handler = func(_ any, ctx context.Context, decode func(any) error, interceptor grpc.UnaryServerInterceptor) (any, error) {
				c := new(call)
				g.begin(ctx, c, m, nil)
				return c.serveUnary(decode, interceptor)
			}
		}
		for i, d := range desc.Streams {
			m := find(d.StreamName)
			handler := innermost(m, d.Handler)
			desc.Streams[i].Handler = handler
			if m.probe {
				// grpc-go runs no interceptor, not even one from a raw option, around a stream
				// that declares neither direction.
				info := &grpc.StreamServerInfo{FullMethod: m.name, IsServerStream: true}
				desc.Streams[i] = grpc.StreamDesc{StreamName: d.StreamName, Handler: func(impl any, ss grpc.ServerStream) error {
					return g.serveStream(impl, ss, info, handler)
				}}
			}
		}
		into.RegisterService(&desc, svc.impl)
	}
}

// chain makes one interceptor of several, the first outermost; or nil, of none.
func chain(all []grpc.UnaryServerInterceptor) grpc.UnaryServerInterceptor {
	switch len(all) {
	case 0:
		return nil
	case 1:
		return all[0]
	}
	first, rest := all[0], chain(all[1:])
	return func(ctx context.Context, request any, info *grpc.UnaryServerInfo, handler grpc.UnaryHandler) (any, error) {
		return first(ctx, request, info, func(ctx context.Context, request any) (any, error) { return rest(ctx, request, info, handler) })
	}
}
