package kernel

import (
	"fmt"
	"reflect"
	"strings"

	"go.uber.org/fx"
)

// Once marks a module as listed, for [Needs], and makes listing it twice an error
// that says so. It goes first among the module's options.
func Once(module string) fx.Option {
	return fx.Provide(fx.Annotated{Name: module, Target: func() *listedTwice { return &listedTwice{} }})
}

// listedTwice is named for how it reads in dig's error about a second provider.
type listedTwice struct{}

// Needs fails with "<who> needs <module>" unless one of the modules, each marked by
// [Once], is listed.
func Needs(who string, oneOf ...string) fx.Option {
	var params []reflect.Type
	for _, module := range oneOf {
		params = append(params, tagged[fx.In](reflect.TypeFor[*listedTwice](), nameTag(module)+optionalTag))
	}
	check := function(params, func(args []reflect.Value) error {
		for _, arg := range args {
			if !arg.Field(1).IsNil() {
				return nil
			}
		}
		return fmt.Errorf("%s needs %s", who, strings.Join(oneOf, " or "))
	})
	return fx.Module(who, fx.Invoke(check))
}
