package kernel

import (
	"fmt"
	"reflect"
	"slices"
	"strconv"

	"go.uber.org/dig"
	"go.uber.org/fx"

	"github.com/keelson/keelson/kernel/internal/fxprivate"
)

var errorType = reflect.TypeFor[error]()

// constructor is a user's constructor, made ready to be wrapped in another.
type constructor struct {
	fn      reflect.Value
	pc      uintptr // of the user's own function
	params  []reflect.Type
	results []reflect.Type // without the error
}

// newConstructor accepts a function, or one in fx.Annotate.
func newConstructor(target any) (*constructor, error) {
	c := &constructor{fn: reflect.ValueOf(target)}
	if fxprivate.IsAnnotated(target) {
		built, pc, err := fxprivate.BuildAnnotated(target)
		if err != nil {
			return nil, err
		}
		c.fn, c.pc = reflect.ValueOf(built), pc
	}
	if c.fn.Kind() != reflect.Func || c.fn.IsNil() {
		return nil, fmt.Errorf("needs a constructor function, not %T", target)
	}
	if c.pc == 0 {
		c.pc = c.fn.Pointer()
	}
	c.params, c.results = slices.Collect(c.fn.Type().Ins()), slices.Collect(c.fn.Type().Outs())
	if c.fn.Type().IsVariadic() { // fx passes nothing for these
		c.params = c.params[:len(c.params)-1]
	}
	if n := len(c.results); n > 0 && c.results[n-1] == errorType {
		c.results = c.results[:n-1]
	}
	return c, nil
}

func (c *constructor) call(args []reflect.Value) ([]reflect.Value, error) {
	out := c.fn.Call(args)
	if len(out) > len(c.results) {
		err, _ := out[len(c.results)].Interface().(error)
		return out[:len(c.results)], err
	}
	return out, nil
}

// wrap returns a constructor that takes first and then c's parameters, and gives the
// listed results and an error. Those that body does not return are zero. fx's errors
// and events name the user's function, not the wrapper.
func (c *constructor) wrap(first reflect.Type, results []reflect.Type, body func(first reflect.Value, args []reflect.Value) ([]reflect.Value, error)) any {
	signature := reflect.FuncOf(slices.Concat([]reflect.Type{first}, c.params), slices.Concat(results, []reflect.Type{errorType}), false)
	wrapper := reflect.MakeFunc(signature, func(args []reflect.Value) []reflect.Value {
		out, err := body(args[0], args[1:])
		for _, t := range results[len(out):] {
			out = append(out, reflect.Zero(t))
		}
		return append(out, reflect.ValueOf(&err).Elem())
	})
	return fxprivate.Locate(wrapper.Interface(), c.pc)
}

// function returns a function of the given parameters, which returns body's error.
func function(params []reflect.Type, body func(args []reflect.Value) error) any {
	signature := reflect.FuncOf(params, []reflect.Type{errorType}, false)
	return reflect.MakeFunc(signature, func(args []reflect.Value) []reflect.Value {
		err := body(args)
		return []reflect.Value{reflect.ValueOf(&err).Elem()}
	}).Interface()
}

// members returns v, or the fields of an fx.In or fx.Out struct, to any depth.
func members(v reflect.Value) []reflect.Value {
	if !dig.IsIn(v.Type()) && !dig.IsOut(v.Type()) {
		return []reflect.Value{v}
	}
	var all []reflect.Value
	for f, value := range v.Fields() {
		if f.IsExported() {
			all = append(all, members(value)...)
		}
	}
	return all
}

// tagged returns an fx.In or fx.Out struct whose second and last field is a t with the tag.
func tagged[Marker fx.In | fx.Out](t reflect.Type, tag string) reflect.Type {
	marker := reflect.TypeFor[Marker]()
	return reflect.StructOf([]reflect.StructField{
		{Name: marker.Name(), Type: marker, Anonymous: true},
		{Name: "Value", Type: t, Tag: reflect.StructTag(tag)},
	})
}

const optionalTag = ` optional:"true"`

func nameTag(name string) string { return "name:" + strconv.Quote(name) }
