package fxprivate

import (
	"errors"
	"reflect"

	"go.uber.org/fx"
)

// IsAnnotated reports whether fx.Annotate returned target.
func IsAnnotated(target any) bool {
	// The second is what it returns for annotations that contradict each other.
	failed := fx.Annotate(nil, fx.ParamTags(""), fx.ParamTags(""))
	t := reflect.TypeOf(target)
	return t == reflect.TypeOf(fx.Annotate(nil)) || t == reflect.TypeOf(failed)
}

// BuildAnnotated returns the function that fx would call for a result of fx.Annotate,
// or else fails. It also returns the address of the function that was annotated, or else 0.
func BuildAnnotated(target any) (function any, pc uintptr, err error) {
	annotated := reflect.New(reflect.TypeOf(target))
	annotated.Elem().Set(reflect.ValueOf(target))
	if failure, ok := annotated.Interface().(error); ok {
		return nil, 0, failure
	}
	builder, ok := annotated.Interface().(interface{ Build() (any, error) })
	if !ok {
		return nil, 0, errors.New("the kernel cannot read the fx.Annotate of fx " + fx.Version + ": use an fx.In struct instead")
	}
	if own, _ := read[any](field(annotated, "Target")); reflect.ValueOf(own).Kind() == reflect.Func {
		pc = reflect.ValueOf(own).Pointer()
	}
	function, err = builder.Build()
	return function, pc, err
}

// Locate returns a constructor for fx.Provide that calls function. fx's errors name the
// function at pc as the constructor, or else they name function itself.
func Locate(function any, pc uintptr) any {
	target := fx.Annotate(function)
	annotated := reflect.New(reflect.TypeOf(target))
	annotated.Elem().Set(reflect.ValueOf(target))
	if location := field(annotated, "FuncPtr"); location.Kind() == reflect.Uintptr {
		location.SetUint(uint64(pc))
	}
	return annotated.Elem().Interface()
}
