package kernel

import (
	"cmp"
	"reflect"
	"slices"

	"go.uber.org/dig"
	"go.uber.org/fx"

	"github.com/keelson/keelson/kernel/internal/fxprivate"
	"github.com/keelson/keelson/lifecycle"
)

// This file is how a [Service] comes to be registered. Its constructor registers what it
// has built, so that it is registered before its dependents. fx.Decorate may then change
// that value, and under fx.Replace the constructor is not called at all. So an invoke asks
// for the value as a dependent would, and puts any replacement in the original's place.

// declaration is one call of [Service]. Applications may share it, so it never changes.
type declaration struct {
	name    string
	options []lifecycle.Option
	key     fxprivate.Key // under which the service is provided; zero if it is not
}

// providedAs returns the key of the first service among a constructor's results. It is
// zero if that is not provided as a single value, and so cannot be replaced.
func providedAs(results []reflect.Type) fxprivate.Key {
	t, tag := results[slices.IndexFunc(results, holdsService)], reflect.StructTag("")
	if isPlain(t) {
		return fxprivate.Key{}
	}
	for dig.IsOut(t) {
		fields := slices.Collect(t.Fields())
		f := fields[slices.IndexFunc(fields, func(f reflect.StructField) bool { return f.IsExported() && holdsService(f.Type) })]
		t, tag = f.Type, f.Tag
	}
	if tag.Get("group") != "" {
		return fxprivate.Key{}
	}
	return fxprivate.Key{Type: t, Name: tag.Get("name")}
}

// follow returns the options that have the service built, and any replacement registered.
func (d *declaration) follow() fx.Option {
	params := []reflect.Type{registrarType(d.name), tagged[fx.In](d.key.Type, nameTag(d.key.Name))}
	register := function(params, func(args []reflect.Value) error {
		k, after := readRegistrar(args[0])
		k.catchUp()
		return k.registerReplacement(d, args[1].Field(1), after)
	})
	return fx.Options(fx.Provide(fx.Annotated{Group: "kernel.services", Target: func() *declaration { return d }}), fx.Invoke(register))
}

// replacements is what one application knows of its declarations.
type replacements struct {
	declared    []*declaration
	registered  map[*declaration]*registration
	decorations int // how many values had been decorated when they were last looked at
}

type registration struct {
	service lifecycle.Service
	origin  *origin
	after   []predecessor
}

func newReplacements(declared []*declaration) replacements {
	slices.SortFunc(declared, func(a, b *declaration) int { return cmp.Compare(a.name, b.name) }) // dig shuffles them
	return replacements{declared: declared, registered: map[*declaration]*registration{}}
}

// registerOriginal registers what the constructor built from args.
func (k *core) registerOriginal(d *declaration, svc lifecycle.Service, args []reflect.Value, after []predecessor) error {
	k.catchUp()
	if k.replacements.registered[d] != nil {
		return nil // it has been replaced, and was built only for the constructor's other results
	}
	o := k.origins.trace(d.name, lifecycle.PhaseOf(svc, d.options...), args)
	if err := k.controller.Register(d.name, svc, slices.Concat(d.options, k.origins.after(after), o.options())...); err != nil {
		return err
	}
	k.origins.addService(svc, o)
	k.replacements.registered[d] = &registration{service: svc, origin: o, after: after}
	return nil
}

// registerReplacement registers the value that the service's dependents are given, unless
// that is registered already.
func (k *core) registerReplacement(d *declaration, value reflect.Value, after []predecessor) error {
	if isNil(value) {
		return nil // it is disabled
	}
	svc, _ := reflect.TypeAssert[lifecycle.Service](value)
	old := k.replacements.registered[d]
	if old != nil && len(old.after) >= len(after) && reflect.ValueOf(svc).Comparable() && old.service == svc {
		return nil
	}

	// Nothing tells what a decorator built the replacement from.
	register, o, opts := k.controller.Register, &origin{service: d.name, unknown: true}, d.options
	if old != nil {
		register, o.from = k.controller.Replace, old.origin.from
		if !reflect.ValueOf(svc).Comparable() && !k.fx.HasDecorator(d.key) {
			o.unknown = old.origin.unknown // it is most likely the original
		}
		if len(old.after) > len(after) {
			after = old.after
		}
		if _, configured := svc.(lifecycle.Configured); !configured {
			opts = slices.Concat([]lifecycle.Option{lifecycle.InPhase(old.origin.phase)}, opts)
		}
	}
	o.phase = lifecycle.PhaseOf(svc, opts...)
	if err := register(d.name, svc, slices.Concat(opts, k.origins.after(after), o.options())...); err != nil {
		return err
	}
	k.origins.addService(svc, o)
	k.replacements.registered[d] = &registration{service: svc, origin: o, after: after}
	return nil
}

// noticeReplacements registers the replacements that have been built for dependents
// before the services' own invokes have run.
func (k *core) noticeReplacements() {
	r := &k.replacements
	if len(r.declared) == 0 || r.decorations == k.fx.Decorations() {
		return
	}
	r.decorations = k.fx.Decorations()
	for _, d := range r.declared {
		if value, decorated := k.fx.Decorated(d.key); decorated {
			_ = k.registerReplacement(d, value, nil) // the invoke tries again, and reports the error
		}
	}
}
