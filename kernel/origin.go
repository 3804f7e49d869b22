package kernel

import (
	"log/slog"
	"reflect"
	"slices"

	"go.uber.org/fx"
	"go.uber.org/zap"

	"github.com/keelson/keelson/kernel/config"
	"github.com/keelson/keelson/lifecycle"
	"github.com/keelson/keelson/probes"
)

// OrdersNothing declares that using a T needs no service or hook to be up, as with a registry
// of metrics. Taking a T then does not make a [Service] wait. Without this, the service
// starts after everything that was registered before it.
func OrdersNothing[T any]() fx.Option {
	return fx.Provide(fx.Annotated{Group: "kernel.unordered", Target: reflect.TypeFor[T]})
}

// origins works out what a service was built from. fx exposes no graph, so it looks at
// the values that the constructor was given. It compares values and not types, because a
// decorator may have built another value of the same type from anything at all.
type origins struct {
	services  map[lifecycle.Service][]*origin
	configs   map[reflect.Type][]any
	unordered []reflect.Type // see OrdersNothing

	logger *origin  // nil until the logger is built
	names  []string // of the services so far
}

// origin is where a value came from.
type origin struct {
	service string
	phase   lifecycle.Phase
	from    []*origin
	unknown bool // something it was built from is of unknown origin
}

func (r *origins) addConfig(value any) {
	if r.configs == nil {
		r.configs = map[reflect.Type][]any{}
	}
	t := reflect.TypeOf(value)
	r.configs[t] = append(r.configs[t], value)
}

func (r *origins) addService(svc lifecycle.Service, o *origin) {
	if !slices.Contains(r.names, o.service) {
		r.names = append(r.names, o.service)
	}
	if reflect.ValueOf(svc).Comparable() {
		if r.services == nil {
			r.services = map[lifecycle.Service][]*origin{}
		}
		r.services[svc] = append(r.services[svc], o)
	}
}

// after orders a service after those of its predecessors that are registered.
func (r *origins) after(predecessors []predecessor) (opts []lifecycle.Option) {
	slices.Sort(predecessors) // fx shuffles them
	for _, name := range predecessors {
		if slices.Contains(r.names, string(name)) {
			opts = append(opts, lifecycle.After(string(name)))
		}
	}
	return opts
}

// loggerBuilt notes what the program's logger was built from, among the hooks and
// services that are registered so far.
func (r *origins) loggerBuilt(c *lifecycle.Controller, fromHooks, fromServices bool) {
	r.logger = &origin{}
	if !fromHooks {
		return
	}
	for _, s := range c.Status().Services {
		if fromServices || !slices.Contains(r.names, s.Name) {
			r.logger.from = append(r.logger.from, &origin{service: s.Name, phase: s.Phase})
		}
	}
}

// trace returns the origin of a service whose constructor was given args, without its phase.
func (r *origins) trace(name string, args []reflect.Value) *origin {
	o := &origin{service: name}
	for _, arg := range args {
		for _, v := range members(arg) {
			from, known := r.lookUp(v)
			o.from, o.unknown = append(o.from, from...), o.unknown || !known
		}
	}
	return o
}

// servicesIn returns the names of the services among a constructor's arguments.
func (r *origins) servicesIn(args []reflect.Value) (names []string) {
	for _, arg := range args {
		for _, v := range members(arg) {
			if svc, ok := reflect.TypeAssert[lifecycle.Service](v); ok && reflect.ValueOf(svc).Comparable() {
				for _, o := range r.services[svc] {
					names = append(names, o.service)
				}
			}
		}
	}
	return names
}

// lookUp returns the services that one argument comes from, if that is known.
func (r *origins) lookUp(v reflect.Value) (from []*origin, known bool) {
	if isNil(v) || slices.Contains(r.unordered, v.Type()) { // nil is an optional dependency that is absent
		return nil, true
	}
	switch value := v.Interface().(type) {
	case *lifecycle.Controller, *probes.Registry, *config.Store, *Reloader, LogLevel, Name, fx.Shutdowner:
		return nil, true
	case Logger, *zap.Logger, *slog.Logger:
		if r.logger != nil {
			return r.logger.from, true
		}
	case lifecycle.Service:
		if reflect.ValueOf(value).Comparable() {
			from, known = r.services[value]
		}
	default:
		known = slices.ContainsFunc(r.configs[v.Type()], func(c any) bool { return reflect.DeepEqual(c, value) })
	}
	return from, known
}

// options orders the service after what it was built from. A service of a later
// phase cannot be waited for, but what that was built from still can.
func (o *origin) options() []lifecycle.Option {
	var after []string
	unknown := o.unknown
	seen := map[*origin]bool{}
	for queue := slices.Clone(o.from); len(queue) > 0; queue = queue[1:] {
		from := queue[0]
		if seen[from] {
			continue
		}
		seen[from] = true
		if from.phase <= o.phase {
			after = append(after, from.service)
		}
		if from.phase != o.phase {
			queue, unknown = append(queue, from.from...), unknown || from.unknown
		}
	}
	if unknown {
		return []lifecycle.Option{lifecycle.After(after...), lifecycle.AfterEarlier()}
	}
	return []lifecycle.Option{lifecycle.After(after...)}
}

func isNil(v reflect.Value) bool {
	if v.Kind() == reflect.Interface && !v.IsNil() {
		v = v.Elem()
	}
	return slices.Contains([]reflect.Kind{reflect.Pointer, reflect.Interface, reflect.Func}, v.Kind()) && v.IsNil()
}
