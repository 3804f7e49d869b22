package kernel

import (
	"cmp"
	"fmt"
	"reflect"
	"slices"
	"strconv"

	"go.uber.org/dig"
	"go.uber.org/fx"

	"github.com/keelson/keelson/kernel/internal/fxprivate"
	"github.com/keelson/keelson/lifecycle"
)

// This file is how a [Service] comes to be registered. Its constructor registers what it
// has built, so that it is registered before its dependents. fx.Decorate may then change
// that value, and under fx.Replace the constructor is not called at all. So an invoke asks
// for the value as a dependent would, and registers any replacement instead of the original.
// Other invokes may come before that one, so noticeReplacements also looks for replacements
// before anything else is registered.

// declaration is one call of [Service]. Applications may share it, so it never changes.
type declaration struct {
	name    string
	options []lifecycle.Option
	key     fxprivate.Key // under which the service is provided; zero if it is not

	// A [WrappedService] has both of these.
	wrap         func(needed reflect.Value, svc lifecycle.Service) (lifecycle.Service, error)
	wrapperNeeds reflect.Type
}

// registrar is what it takes to register one service.
type registrar struct {
	core         *core
	after        []predecessor
	wrapperNeeds reflect.Value // zero unless it is a [WrappedService]
	partial      bool          // it has only the core, as in noticeReplacements
}

// registrarType returns an fx.In struct for a registrar. It asks for the lifecycle so that
// the kernel has taken over by then.
func (d *declaration) registrarType() reflect.Type {
	fields := []reflect.StructField{
		{Name: "In", Type: reflect.TypeFor[fx.In](), Anonymous: true},
		{Name: "Core", Type: reflect.TypeFor[*core]()},
		{Name: "Lifecycle", Type: reflect.TypeFor[fx.Lifecycle]()},
		{Name: "After", Type: reflect.TypeFor[[]predecessor](), Tag: reflect.StructTag("group:" + strconv.Quote(afterGroup(d.name)))},
	}
	if d.wrap != nil {
		fields = append(fields, reflect.StructField{Name: "WrapperNeeds", Type: d.wrapperNeeds})
	}
	return reflect.StructOf(fields)
}

func readRegistrar(v reflect.Value) (r registrar) {
	r.core, _ = reflect.TypeAssert[*core](v.FieldByName("Core"))
	r.after, _ = reflect.TypeAssert[[]predecessor](v.FieldByName("After"))
	r.wrapperNeeds = v.FieldByName("WrapperNeeds")
	r.core.catchUp()
	return r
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
	params := []reflect.Type{d.registrarType(), tagged[fx.In](d.key.Type, nameTag(d.key.Name))}
	register := function(params, func(args []reflect.Value) error {
		return readRegistrar(args[0]).registerReplacement(d, args[1].Field(1))
	})
	return fx.Options(fx.Provide(fx.Annotated{Group: "kernel.services", Target: func() *declaration { return d }}), fx.Invoke(register))
}

// replacements is what one application knows of its declarations.
type replacements struct {
	declared   []*declaration // until noticeReplacements has looked at them
	awaited    []awaitedReplacement
	registered map[*declaration]*registration
	disabled   map[*declaration]bool // its constructor returned ErrDisabled
}

// awaitedReplacement is a declaration whose decorator has yet to run.
type awaitedReplacement struct {
	declaration *declaration
	value       func() (_ reflect.Value, made bool)
}

type registration struct {
	service lifecycle.Service // as it is provided, without any wrapper
	origin  *origin
	final   bool // it was made with a whole registrar, which noticeReplacements lacks
}

func newReplacements(declared []*declaration) replacements {
	slices.SortFunc(declared, func(a, b *declaration) int { return cmp.Compare(a.name, b.name) }) // dig shuffles them
	return replacements{declared: declared, registered: map[*declaration]*registration{}, disabled: map[*declaration]bool{}}
}

// registerOriginal registers what the constructor built from args.
func (r registrar) registerOriginal(d *declaration, svc lifecycle.Service, args []reflect.Value) error {
	if r.core.replacements.registered[d] != nil {
		return nil // it has been replaced, and was built only for the constructor's other results
	}
	return r.register(d, svc, d.options, r.core.origins.trace(d.name, args))
}

// registerReplacement registers the value that the service's dependents are given, unless
// that is registered already.
func (r registrar) registerReplacement(d *declaration, value reflect.Value) error {
	if isNil(value) || r.core.replacements.disabled[d] {
		return nil
	}
	svc, _ := reflect.TypeAssert[lifecycle.Service](value)
	// Nothing tells what a decorator built the replacement from.
	o := &origin{service: d.name, unknown: true}
	old := r.core.replacements.registered[d]
	if old == nil {
		return r.register(d, svc, d.options, o)
	}

	canCompare := reflect.ValueOf(svc).Comparable()
	if canCompare && old.service == svc && (old.final || r.partial) {
		return nil
	}
	o.from = slices.Clone(old.origin.from)
	if !canCompare && r.core.fx.Replacement(d.key) == nil {
		o.unknown = old.origin.unknown // it is most likely the original
	}
	opts := d.options
	if _, configured := svc.(lifecycle.Configured); !configured {
		opts = slices.Concat([]lifecycle.Option{lifecycle.InPhase(old.origin.phase)}, opts)
	}
	if r.partial {
		// Nothing that was given the replacement is registered yet, and all that the decorator
		// used is. So the replacement belongs at the end, and not in the original's place.
		if err := r.core.controller.Unregister(d.name); err != nil {
			return err
		}
		delete(r.core.replacements.registered, d)
	}
	return r.register(d, svc, opts, o)
}

// register puts svc on the controller, in the place of any earlier service of d.
func (r registrar) register(d *declaration, svc lifecycle.Service, opts []lifecycle.Option, o *origin) (err error) {
	k, registered := r.core, svc
	if d.wrap != nil && svc != nil {
		registered, err = d.wrap(r.wrapperNeeds, svc)
		if err != nil {
			return fmt.Errorf("%s: %w", d.name, err)
		}
		wrapper := k.origins.trace(d.name, []reflect.Value{r.wrapperNeeds})
		o.from, o.unknown = append(o.from, wrapper.from...), o.unknown || wrapper.unknown
	}
	o.phase = lifecycle.PhaseOf(registered, opts...)
	register := k.controller.Register
	if k.replacements.registered[d] != nil {
		register = k.controller.Replace
	}
	if err := register(d.name, registered, slices.Concat(opts, k.origins.after(r.after), o.options())...); err != nil {
		return err
	}
	k.origins.addService(svc, o)
	k.replacements.registered[d] = &registration{service: svc, origin: o, final: !r.partial}
	if k.main != nil && k.main.command != nil {
		k.main.command.named = append(k.main.command.named, lifecycle.AfterOf(registered, opts...)...)
	}
	return nil
}

// noticeReplacements registers the replacements that have been built for dependents
// before the services' own invokes have run.
func (k *core) noticeReplacements() {
	r := &k.replacements
	for _, d := range r.declared {
		if value := k.fx.Replacement(d.key); value != nil && d.wrap == nil {
			r.awaited = append(r.awaited, awaitedReplacement{d, value})
		}
	}
	r.declared = nil
	r.awaited = slices.DeleteFunc(r.awaited, func(awaited awaitedReplacement) bool {
		value, made := awaited.value()
		if made {
			// The invoke registers it again, and reports any error.
			_ = registrar{core: k, partial: true}.registerReplacement(awaited.declaration, value)
		}
		return made
	})
}
