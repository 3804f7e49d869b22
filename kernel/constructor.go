package kernel

import (
	"fmt"
	"reflect"
	"slices"
	"strconv"

	"go.uber.org/dig"
	"go.uber.org/fx"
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
	if c.fn.IsValid() && c.fn.Type() == reflect.TypeOf(fx.Annotate(nil)) {
		annotated := addressable(c.fn)
		builder, ok := annotated.Addr().Interface().(interface{ Build() (any, error) })
		if !ok {
			return nil, fmt.Errorf("fx.Annotate is not supported with fx %s", fx.Version)
		}
		if own := reflect.ValueOf(annotated.FieldByName("Target").Interface()); own.Kind() == reflect.Func {
			c.pc = own.Pointer()
		}
		built, err := builder.Build()
		if err != nil {
			return nil, err
		}
		c.fn = reflect.ValueOf(built)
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

func addressable(v reflect.Value) reflect.Value {
	clone := reflect.New(v.Type()).Elem()
	clone.Set(v)
	return clone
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
	annotated := addressable(reflect.ValueOf(fx.Annotate(wrapper.Interface())))
	if location := annotated.FieldByName("FuncPtr"); location.CanSet() {
		location.SetUint(uint64(c.pc))
	}
	return annotated.Interface()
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

// namedIn returns an fx.In or fx.Out struct whose one field is a named T.
func namedIn[Marker fx.In | fx.Out, T any](name, moreTags string) reflect.Type {
	marker := reflect.TypeFor[Marker]()
	return reflect.StructOf([]reflect.StructField{
		{Name: marker.Name(), Type: marker, Anonymous: true},
		{Name: "Value", Type: reflect.TypeFor[T](), Tag: reflect.StructTag(nameTag(name) + moreTags)},
	})
}

func nameTag(name string) string { return "name:" + strconv.Quote(name) }
