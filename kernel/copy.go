package kernel

import (
	"fmt"
	"reflect"

	"go.uber.org/fx"

	"github.com/keelson/keelson/kernel/config"
)

// Copy is one copy of a module that a program can list several times under different
// names, as it can list a public and an internal HTTP server. The module's package has a
// type Named, whose method Module returns a copy, and a variable Module for the default.
type Copy struct {
	Package string // the module's package, such as "httpserver"
	Name    string // of the copy's service and configuration section, such as "internal"
	Default string // the name of the default copy, such as "http"
}

// Tag returns the fx tag of what the copy provides.
func (c Copy) Tag() string { return nameTag(c.Name) }

// String returns the copy as it is written in a list of options, which is how [Needs]
// knows it: httpserver.Module, or httpserver.Named("internal").Module().
func (c Copy) String() string {
	if c.Name == c.Default {
		return c.qualify("Module")
	}
	return c.qualify("Module()")
}

func (c Copy) qualify(option string) string {
	if c.Name == c.Default {
		return c.Package + "." + option
	}
	return fmt.Sprintf("%s.Named(%q).%s", c.Package, c.Name, option)
}

// CopyModule returns the module for one copy: its configuration section, its [Service],
// and any other options. build, the service's constructor, asks for the copy's configuration without a tag.
// Its result is provided with [Copy.Tag], and for the default copy also without.
func CopyModule[C any](c Copy, defaults C, build any, others ...fx.Option) fx.Option {
	opts := []fx.Option{
		Once(c.String()),
		NamedConfig(c.Name, defaults),
		fx.Provide(fx.Private, untag(reflect.TypeFor[C](), c.Name), untag(reflect.TypeFor[*config.Live[C]](), c.Name)),
	}
	own, err := newConstructor(build)
	var named *constructor
	if err == nil {
		named, err = newConstructor(fx.Annotate(own.fn.Interface(), fx.ResultTags(c.Tag())))
	}
	if err == nil {
		named.pc = own.pc
		if c.Name == c.Default && len(own.results) > 0 {
			opts = append(opts, fx.Provide(untag(own.results[0], c.Name)))
		}
	}
	opts = append(opts, declareService(&declaration{name: c.Name}, named, err))
	return fx.Module(c.Package, append(opts, others...)...)
}

// ContributeTo is [Contribute] for one copy of a module, whose service is the D. option is
// the name of the module's option, as errors should show it: `Route("GET /")`.
func ContributeTo[D, T any](c Copy, option string, given any, use func(D, T) error, funcTypes ...T) fx.Option {
	label := c.qualify(option)
	target := tagged[fx.In](reflect.TypeFor[D](), c.Tag())
	return fx.Options(
		Needs(label, c.String()),
		contribute(label, given, accepting(funcTypes...), target, func(in reflect.Value, built T, _ []reflect.Value) error {
			to, _ := reflect.TypeAssert[D](in.Field(1))
			return use(to, built)
		}),
	)
}

// untag returns a constructor that provides the named t without its name.
func untag(t reflect.Type, name string) any {
	signature := reflect.FuncOf([]reflect.Type{tagged[fx.In](t, nameTag(name))}, []reflect.Type{t}, false)
	return reflect.MakeFunc(signature, func(args []reflect.Value) []reflect.Value {
		return []reflect.Value{args[0].Field(1)}
	}).Interface()
}
