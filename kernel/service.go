package kernel

import (
	"context"
	"errors"
	"fmt"
	"net/url"
	"reflect"
	"slices"
	"strconv"
	"strings"

	"go.uber.org/fx"

	"github.com/keelson/keelson/lifecycle"
	"github.com/keelson/keelson/probes"
)

// ErrDisabled is what the constructor of a [Service] returns to leave the service out
// of this run. Its dependents get the constructor's other results.
var ErrDisabled = errors.New("disabled")

// Service builds a [lifecycle.Service] with its dependencies injected, whether or not
// anything needs it, and registers it under name. It also provides the result, unless
// its type is plain lifecycle.Service or lifecycle.Func. The constructor may be
// wrapped in fx.Annotate.
//
// The service starts after the services of its phase that it was built from.
// Configuration and the kernel's own types need no wait. Any other parameter may hide
// a dependency, so it means "after everything registered earlier".
func Service(name string, constructor any, opts ...lifecycle.Option) fx.Option {
	c, err := newConstructor(constructor)
	if err == nil && !slices.ContainsFunc(c.results, holdsService) {
		err = fmt.Errorf("%v returns nothing with the method Run(context.Context, func()) error", c.fn.Type())
	}
	if err == nil && (name == "" || strings.Contains(name, "`")) {
		err = errors.New("needs a name, without backquotes")
	}
	if err != nil {
		return fx.Error(fmt.Errorf("kernel.Service(%q): %w", name, err))
	}

	provided := append(slices.DeleteFunc(slices.Clone(c.results), isPlain), namedIn[fx.Out, service](name, ""))
	own := reflect.StructOf([]reflect.StructField{
		{Name: "In", Type: reflect.TypeFor[fx.In](), Anonymous: true},
		{Name: "Core", Type: reflect.TypeFor[*core]()},
		{Name: "After", Type: reflect.TypeFor[[]predecessor](), Tag: reflect.StructTag("group:" + strconv.Quote(afterGroup(name)))},
	})
	build := c.wrap(own, provided, func(first reflect.Value, args []reflect.Value) ([]reflect.Value, error) {
		results, err := c.call(args)
		switch {
		case err == nil:
			k, _ := first.Field(1).Interface().(*core)
			after, _ := first.Field(2).Interface().([]predecessor)
			err = k.register(name, serviceIn(results), args, slices.Concat(opts, k.origins.after(after)))
		case errors.Is(err, ErrDisabled):
			err = nil
		default:
			err = fmt.Errorf("%s: %w", name, err)
		}
		return slices.DeleteFunc(results, func(v reflect.Value) bool { return isPlain(v.Type()) }), err
	})
	need := reflect.FuncOf([]reflect.Type{namedIn[fx.In, service](name, "")}, nil, false)
	return fx.Options(fx.Provide(build), fx.Invoke(reflect.MakeFunc(need, func([]reflect.Value) []reflect.Value { return nil }).Interface()))
}

// StartAfter makes one [Service] start after, and so stop before, another that it is
// not built from, whatever the order of the options. It does nothing unless both are
// in this run.
func StartAfter(name, other string) fx.Option {
	// Depending on the other has it registered first, so that it cannot come to be
	// after this one as "everything registered earlier".
	built := namedIn[fx.In, service](other, ` optional:"true"`)
	signature := reflect.FuncOf([]reflect.Type{built}, []reflect.Type{reflect.TypeFor[predecessor]()}, false)
	provide := reflect.MakeFunc(signature, func([]reflect.Value) []reflect.Value {
		return []reflect.Value{reflect.ValueOf(predecessor(other))}
	})
	return fx.Provide(fx.Annotated{Group: afterGroup(name), Target: provide.Interface()})
}

// predecessor is the name of a service, given to [StartAfter].
type predecessor string

func afterGroup(name string) string { return "kernel.after." + url.QueryEscape(name) } // dig splits at commas

// service, by name, stands for the building of one [Service].
type service struct{}

var serviceType = reflect.TypeFor[lifecycle.Service]()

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

func (k *core) register(name string, svc lifecycle.Service, args []reflect.Value, opts []lifecycle.Option) error {
	o := k.origins.trace(name, lifecycle.PhaseOf(svc, opts...), args)
	if err := k.controller.Register(name, svc, slices.Concat(opts, o.options())...); err != nil {
		return err
	}
	k.origins.addService(svc, o)
	return nil
}

// Supervisor registers a [*lifecycle.Supervisor] in the Workers phase, and provides
// it tagged name:"<name>".
func Supervisor(name string) fx.Option {
	return Service(name, fx.Annotate(lifecycle.NewSupervisor, fx.ResultTags(nameTag(name))), lifecycle.InPhase(lifecycle.Workers))
}

// Check adds a polled check, which runs while the program is up. The constructor
// returns a func(context.Context) error or something with such a Check method, for a
// readiness check at the default interval; or a [probes.Check], for any other.
func Check(name string, constructor any) fx.Option {
	return Contribute(fmt.Sprintf("kernel.Check(%q)", name), constructor, func(c *lifecycle.Controller, built any) error {
		var check probes.Check
		runType := reflect.TypeOf(check.Run)
		switch v := built.(type) {
		case probes.Check:
			check = v
		case interface{ Check(context.Context) error }:
			check.Run = v.Check
		default:
			if !reflect.TypeOf(v).ConvertibleTo(runType) {
				return fmt.Errorf("%T is not a probes.Check or a %v, and has no Check method", v, runType)
			}
			reflect.ValueOf(&check.Run).Elem().Set(reflect.ValueOf(v).Convert(runType))
		}
		check.Name = name
		return c.AddCheck(check)
	})
}

// Contribute is how a module takes one-line contributions, such as routes. It calls
// constructor with its dependencies injected, and passes the result, which must be a
// T, to use, along with the application's D. Contributions are made in the order in
// which their options are written, however those are nested. Errors begin with label.
func Contribute[D, T any](label string, constructor any, use func(D, T) error) fx.Option {
	c, err := newConstructor(constructor)
	if want := reflect.TypeFor[T](); err == nil && (len(c.results) != 1 || !c.results[0].AssignableTo(want)) {
		err = fmt.Errorf("the constructor must return a %v, and may add an error; it is a %v", want, c.fn.Type())
	}
	if err != nil {
		return fx.Error(fmt.Errorf("%s: %w", label, err))
	}
	type made struct{}
	contribute := func(first reflect.Value, args []reflect.Value) error {
		results, err := c.call(args)
		if err != nil {
			return err
		}
		if isNil(results[0]) {
			return errors.New("the constructor returned nil")
		}
		var built T
		reflect.ValueOf(&built).Elem().Set(results[0])
		to, _ := first.Interface().(D)
		return use(to, built)
	}
	build := c.wrap(reflect.TypeFor[D](), []reflect.Type{reflect.TypeFor[made]()}, func(first reflect.Value, args []reflect.Value) ([]reflect.Value, error) {
		if err := contribute(first, args); err != nil {
			return nil, fmt.Errorf("%s: %w", label, err)
		}
		return nil, nil
	})
	// fx runs a module's invokes after those of the modules in it, so a module each
	// is what keeps the written order.
	return fx.Module(label, fx.Provide(build, fx.Private), fx.Invoke(func(made) {}))
}
