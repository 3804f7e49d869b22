package kernel

import (
	"errors"
	"fmt"
	"net/url"
	"reflect"
	"slices"
	"strconv"
	"strings"

	"go.uber.org/fx"

	"github.com/keelson/keelson/lifecycle"
)

// ErrDisabled is what the constructor of a [Service] returns to leave the service out
// of this run. Its dependents get the constructor's other results.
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
	c, err := accepting[lifecycle.Service](lifecycle.Func(nil)).constructor(constructor)
	return serviceFrom(name, c, err, opts)
}

func serviceFrom(name string, c *constructor, err error, opts []lifecycle.Option) fx.Option {
	if err == nil && !slices.ContainsFunc(c.results, holdsService) {
		err = fmt.Errorf("%v returns nothing with the method Run(context.Context, func()) error", c.fn.Type())
	}
	if err == nil && (name == "" || strings.Contains(name, "`")) {
		err = errors.New("needs a name, without backquotes")
	}
	if err != nil {
		return fx.Error(fmt.Errorf("kernel.Service(%q): %w", name, err))
	}

	d := &declaration{name: name, options: opts, key: providedAs(c.results)}
	provided := append(slices.DeleteFunc(slices.Clone(c.results), isPlain), tagged[fx.Out](serviceMarker, nameTag(name)))
	build := c.wrap(registrarType(name), provided, func(first reflect.Value, args []reflect.Value) ([]reflect.Value, error) {
		results, err := c.call(args)
		switch {
		case err == nil:
			k, after := readRegistrar(first)
			err = k.registerOriginal(d, serviceIn(results), args, after)
		case errors.Is(err, ErrDisabled):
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

// registrarType returns an fx.In struct with what it takes to register the named service.
// It asks for the lifecycle so that the kernel has taken over by then.
func registrarType(name string) reflect.Type {
	return reflect.StructOf([]reflect.StructField{
		{Name: "In", Type: reflect.TypeFor[fx.In](), Anonymous: true},
		{Name: "Core", Type: reflect.TypeFor[*core]()},
		{Name: "Lifecycle", Type: reflect.TypeFor[fx.Lifecycle]()},
		{Name: "After", Type: reflect.TypeFor[[]predecessor](), Tag: reflect.StructTag("group:" + strconv.Quote(afterGroup(name)))},
	})
}

func readRegistrar(v reflect.Value) (*core, []predecessor) {
	k, _ := reflect.TypeAssert[*core](v.FieldByName("Core"))
	after, _ := reflect.TypeAssert[[]predecessor](v.FieldByName("After"))
	return k, after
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
