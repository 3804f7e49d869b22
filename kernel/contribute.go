package kernel

import (
	"context"
	"errors"
	"fmt"
	"reflect"
	"slices"
	"sync"

	"go.uber.org/fx"

	"github.com/keelson/keelson/kernel/internal/fxprivate"
	"github.com/keelson/keelson/probes"
)

// Contribute is how a module takes one-line contributions, such as routes. given is a T,
// or a constructor that returns one and has its dependencies injected. Contribute passes
// the T to use, along with the application's D. Contributions are made in the order in
// which their options are written, however those are nested. Errors begin with label.
//
// If T is an interface, funcTypes are nil values of the function types that implement it,
// such as http.HandlerFunc(nil). A plain function of that signature then counts as a T.
func Contribute[D, T any](label string, given any, use func(D, T) error, funcTypes ...T) fx.Option {
	return contribute(label, given, accepting(funcTypes...), reflect.TypeFor[D](), func(to reflect.Value, built T, _ []reflect.Value) error {
		target, _ := reflect.TypeAssert[D](to)
		return use(target, built)
	})
}

// contribute passes use a value of the type target, the T, and the constructor's arguments.
func contribute[T any](label string, given any, accepted accepted[T], target reflect.Type, use func(reflect.Value, T, []reflect.Value) error) fx.Option {
	c, err := accepted.constructor(given)
	if err == nil && (len(c.results) != 1 || c.results[0] != reflect.TypeFor[any]() && accepted.conversion(c.results[0]) == nil) {
		err = fmt.Errorf("the constructor must return a %v, and may add an error; it is a %v", reflect.TypeFor[T](), c.fn.Type())
	}
	if err == nil {
		err = checkModuleOrder()
	}
	if err != nil {
		return fx.Error(fmt.Errorf("%s: %w", label, err))
	}
	buildAndUse := func(to reflect.Value, args []reflect.Value) error {
		results, err := c.call(args)
		if err != nil {
			return err
		}
		if isNil(results[0]) {
			return errors.New("the constructor returned nil")
		}
		built := reflect.ValueOf(results[0].Interface()) // its dynamic type, if it is declared as any
		if accepted.conversion(built.Type()) == nil {
			return fmt.Errorf("the constructor must return a %v, and returned a %v", reflect.TypeFor[T](), built.Type())
		}
		return use(to, accepted.convert(built), args)
	}
	type made struct{}
	build := c.wrap(target, []reflect.Type{reflect.TypeFor[made]()}, func(to reflect.Value, args []reflect.Value) ([]reflect.Value, error) {
		if err := buildAndUse(to, args); err != nil {
			return nil, fmt.Errorf("%s: %w", label, err)
		}
		return nil, nil
	})
	// fx runs a module's invokes after those of the modules in it, so a module each
	// is what keeps the written order.
	return fx.Module(label, fx.Provide(build, fx.Private), fx.Invoke(func(made) {}))
}

// checkModuleOrder tries whether the program's version of fx invokes sibling modules in the
// order written. fx does not promise that, and the order of middleware depends on it.
var checkModuleOrder = sync.OnceValue(func() error {
	var invoked []int
	opts := []fx.Option{fx.NopLogger}
	for i := range 12 { // a shuffle leaves them in order once in 479 million times
		opts = append(opts, fx.Module("order", fx.Invoke(func() { invoked = append(invoked, i) })))
	}
	if err := fx.New(opts...).Err(); err != nil || slices.IsSorted(invoked) {
		return err
	}
	return fmt.Errorf("fx %s does not invoke modules in the order written (use the version in Keelson's go.mod)", fx.Version)
})

// accepted is the function types that count as a T, besides T itself.
type accepted[T any] []reflect.Type

func accepting[T any](funcTypes ...T) (types accepted[T]) {
	for _, example := range funcTypes {
		types = append(types, reflect.TypeOf(example))
	}
	return types
}

// conversion returns the type that a t is converted to in order to be a T, or nil.
func (a accepted[T]) conversion(t reflect.Type) reflect.Type {
	want := reflect.TypeFor[T]()
	if t.Kind() == reflect.Func && (t.NumMethod() == 0 || !t.AssignableTo(want)) {
		for _, funcType := range a {
			if t.ConvertibleTo(funcType) {
				return funcType
			}
		}
	}
	if t.AssignableTo(want) || want.Kind() == reflect.Func && t.ConvertibleTo(want) {
		return want
	}
	return nil
}

func (a accepted[T]) convert(v reflect.Value) T {
	converted, _ := reflect.TypeAssert[T](v.Convert(a.conversion(v.Type())))
	return converted
}

// constructor returns given if it is a constructor, and one that returns it if it is a T.
func (a accepted[T]) constructor(given any) (*constructor, error) {
	v := reflect.ValueOf(given)
	switch {
	case given == nil || isNil(v):
		return nil, errors.New("it is nil")
	case fxprivate.IsAnnotated(given):
		return newConstructor(given)
	}
	to := a.conversion(v.Type())
	// Everything is an empty interface, so there a function without methods is a constructor.
	if v.Kind() == reflect.Func && (to == nil || to.Kind() == reflect.Interface && v.NumMethod() == 0) {
		return newConstructor(given)
	}
	if to == nil {
		return nil, fmt.Errorf("needs a %v or a constructor function, not %T", reflect.TypeFor[T](), given)
	}
	value := a.convert(v)
	return newConstructor(func() T { return value })
}

// Check adds a polled check, which runs while the program is up. given is the check, or a
// constructor that returns it. A func(context.Context) error, or something with such a
// Check method, is a readiness check at the default interval. A [probes.Check] can be any
// other.
//
// While a readiness check fails, services that fail spend no restarts. The exceptions are
// those that the constructor was given, and the services that those were built from.
func Check(name string, given any) fx.Option {
	label := fmt.Sprintf("kernel.Check(%q)", name)
	return contribute(label, given, accepting[any](checkFunc(nil)), reflect.TypeFor[*core](), func(to reflect.Value, built any, args []reflect.Value) error {
		var check probes.Check
		switch v := built.(type) {
		case probes.Check:
			check = v
		case interface{ Check(context.Context) error }:
			check.Run = v.Check
		default:
			return fmt.Errorf("%T is not a probes.Check or a func(context.Context) error, and has no Check method", v)
		}
		check.Name = name
		k, _ := reflect.TypeAssert[*core](to)
		k.catchUp()
		return k.controller.AddCheck(check, k.origins.servicesIn(args)...)
	})
}

type checkFunc func(context.Context) error

func (f checkFunc) Check(ctx context.Context) error { return f(ctx) }
