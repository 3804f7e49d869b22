package kernel

import (
	"errors"
	"fmt"
	"net/url"
	"reflect"
	"slices"
	"strings"

	"go.uber.org/fx"

	"github.com/keelson/keelson/lifecycle"
)

// ErrDisabled is what the constructor of a [Service] returns to leave the service out
// of this run, however it is decorated. Its dependents get the constructor's other results.
var ErrDisabled = errors.New("disabled")

// Service builds a [lifecycle.Service] with its dependencies injected, whether or not
// anything needs it, and registers it under name. It also provides the result, unless
// its type is plain lifecycle.Service or lifecycle.Func. If fx.Replace or fx.Decorate
// changes what is provided, the replacement runs instead. The constructor may be wrapped
// in fx.Annotate. A service that needs no dependencies can be given as itself, and is
// then not provided.
//
// The service starts after the services of its phase that it was built from.
// Configuration and the kernel's own types need no wait. Any other parameter may hide
// a dependency, so it means "after everything registered earlier".
func Service(name string, constructor any, opts ...lifecycle.Option) fx.Option {
	c, err := serviceConstructor(constructor)
	return declareService(&declaration{name: name, options: opts}, c, err)
}

// WrappedService is [Service] for a module that runs other people's services in a way of
// its own, such as on one replica only. The constructor's result is provided and can be
// replaced as usual, but what is registered is the service that wrap returns for it. The W
// is injected, and counts as something that the service was built from.
func WrappedService[W any](name string, constructor any, wrap func(W, lifecycle.Service) (lifecycle.Service, error), opts ...lifecycle.Option) fx.Option {
	c, err := serviceConstructor(constructor)
	d := &declaration{name: name, options: opts, wrapperNeeds: reflect.TypeFor[W]()}
	d.wrap = func(needed reflect.Value, svc lifecycle.Service) (lifecycle.Service, error) {
		w, _ := reflect.TypeAssert[W](needed)
		return wrap(w, svc)
	}
	return declareService(d, c, err)
}

func serviceConstructor(given any) (*constructor, error) {
	return accepting[lifecycle.Service](lifecycle.Func(nil)).constructor(given)
}

// declareService returns the options for d, or err if its constructor could not be read.
func declareService(d *declaration, c *constructor, err error) fx.Option {
	name := d.name
	if err == nil && !slices.ContainsFunc(c.results, holdsService) {
		err = fmt.Errorf("%v returns nothing with the method Run(context.Context, func()) error", c.fn.Type())
	}
	if err == nil && (name == "" || strings.Contains(name, "`")) {
		err = errors.New("needs a name, without backquotes")
	}
	if err != nil {
		return fx.Error(fmt.Errorf("kernel.Service(%q): %w", name, err))
	}

	d.key = providedAs(c.results)
	provided := append(slices.DeleteFunc(slices.Clone(c.results), isPlain), tagged[fx.Out](serviceMarker, nameTag(name)))
	build := c.wrap(d.registrarType(), provided, func(first reflect.Value, args []reflect.Value) ([]reflect.Value, error) {
		results, err := c.call(args)
		switch {
		case err == nil:
			err = readRegistrar(first).registerOriginal(d, serviceIn(results), args)
		case errors.Is(err, ErrDisabled):
			readRegistrar(first).core.replacements.disabled[d] = true
			err = nil
		default:
			err = fmt.Errorf("%s: %w", name, err)
		}
		return slices.DeleteFunc(results, func(v reflect.Value) bool { return isPlain(v.Type()) }), err
	})
	if d.key.Type != nil {
		return fx.Options(fx.Provide(build), d.follow())
	}
	need := function([]reflect.Type{tagged[fx.In](serviceMarker, nameTag(name))}, func([]reflect.Value) error { return nil })
	return fx.Options(fx.Provide(build), fx.Invoke(need))
}

// StartAfter makes one [Service] start after, and so stop before, another that it is
// not built from, whatever the order of the options. It does nothing unless both are
// in this run.
func StartAfter(name, other string) fx.Option {
	// Depending on the other has it registered first, so that it cannot come to be
	// after this one as "everything registered earlier".
	built := tagged[fx.In](serviceMarker, nameTag(other)+optionalTag)
	signature := reflect.FuncOf([]reflect.Type{built}, []reflect.Type{reflect.TypeFor[predecessor]()}, false)
	provide := reflect.MakeFunc(signature, func([]reflect.Value) []reflect.Value {
		return []reflect.Value{reflect.ValueOf(predecessor(other))}
	})
	return fx.Provide(fx.Annotated{Group: afterGroup(name), Target: provide.Interface()})
}

// predecessor is the name of a service, given to [StartAfter].
type predecessor string

func afterGroup(name string) string { return "kernel.after." + url.QueryEscape(name) } // dig splits at commas

// service is provided under the name of each [Service], so that asking for it builds that one.
type service struct{}

var (
	serviceMarker = reflect.TypeFor[service]()
	serviceType   = reflect.TypeFor[lifecycle.Service]()
)

func isPlain(t reflect.Type) bool { return t == serviceType || t == reflect.TypeFor[lifecycle.Func]() }

func holdsService(t reflect.Type) bool {
	return slices.ContainsFunc(members(reflect.Zero(t)), func(v reflect.Value) bool { return v.Type().Implements(serviceType) })
}

// serviceIn returns the first service among a constructor's results, or nil.
func serviceIn(results []reflect.Value) lifecycle.Service {
	for _, result := range results {
		for _, v := range members(result) {
			if v.Type().Implements(serviceType) && !isNil(v) {
				svc, _ := v.Interface().(lifecycle.Service)
				return svc
			}
		}
	}
	return nil
}

// Supervisor registers a [*lifecycle.Supervisor] in the Workers phase, and provides
// it tagged name:"<name>".
func Supervisor(name string) fx.Option {
	return Service(name, fx.Annotate(lifecycle.NewSupervisor, fx.ResultTags(nameTag(name))), lifecycle.InPhase(lifecycle.Workers))
}
