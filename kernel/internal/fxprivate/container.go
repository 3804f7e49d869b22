package fxprivate

import (
	"reflect"
	"strings"

	"go.uber.org/dig"
)

// Key identifies a value in the container: by its type, and its name or its group.
type Key struct {
	Type        reflect.Type
	Name, Group string
}

// Built returns the value that constructors at the top level are given for key, if it
// has been built. It builds nothing. Without dig's fields, nothing has been built.
func (a App) Built(key Key) (reflect.Value, bool) {
	if a.HasDecorator(key) {
		return a.decoratedValue(key)
	}
	return read[reflect.Value](a.lookUp("values", key))
}

func (a App) decoratedValue(key Key) (reflect.Value, bool) {
	return read[reflect.Value](a.lookUp("decoratedValues", key))
}

// HasDecorator reports whether key is decorated or replaced at the top level, or else false.
func (a App) HasDecorator(key Key) bool { return a.lookUp("decorators", key).IsValid() }

// Replacement returns a function that tells what fx.Decorate or fx.Replace has made of key,
// once it has, in the module that provides key. It returns nil if key is not decorated
// there or in a module around it, and if it cannot tell.
func (a App) Replacement(key Key) func() (reflect.Value, bool) {
	scope := a.scope
	if providers := a.lookUp("providers", key); providers.Kind() == reflect.Slice && providers.Len() > 0 {
		if own := field(providers.Index(0), "origS"); own.IsValid() {
			scope = own
		}
	}
	for ; scope.IsValid(); scope = field(scope, "parentScope") {
		if module := (App{scope: scope}); module.HasDecorator(key) {
			return func() (reflect.Value, bool) { return module.decoratedValue(key) }
		}
	}
	return nil
}

// BuiltCount returns how many values have been built, or else 0. It is much cheaper than
// [App.Built], whose answers stay the same for as long as it does.
func (a App) BuiltCount() int { return length(a.values) + length(a.decorated) }

func length(entries reflect.Value) int {
	if entries.Kind() != reflect.Map {
		return 0
	}
	return entries.Len()
}

// MayNeed reports whether the value for key is built, directly or not, from a value of
// type t. It does not look into what values of the types in except are built from. It
// reports true if it cannot tell, as for a value that is private to a module.
func (a App) MayNeed(key Key, t reflect.Type, except ...reflect.Type) bool {
	seen := map[Key]bool{}
	for _, skipped := range except {
		seen[Key{Type: skipped}] = true
	}
	for queue := []Key{key}; len(queue) > 0; queue = queue[1:] {
		next := queue[0]
		if next.Type == t {
			return true
		}
		if seen[next] {
			continue
		}
		seen[next] = true
		functions, known := a.builders(next)
		if !known {
			return true
		}
		for _, function := range functions {
			for i := range function.NumIn() {
				if !function.IsVariadic() || i < function.NumIn()-1 {
					queue = append(queue, keysOf(function.In(i), "")...)
				}
			}
		}
	}
	return false
}

// builders returns the types of the constructors and the decorator for key.
func (a App) builders(key Key) (functions []reflect.Type, known bool) {
	var fields []reflect.Value
	if providers := a.lookUp("providers", key); providers.Kind() == reflect.Slice {
		for i := range providers.Len() {
			fields = append(fields, field(providers.Index(i), "ctype"))
		}
	}
	if decorator := a.lookUp("decorators", key); decorator.IsValid() {
		fields = append(fields, field(decorator, "dtype"))
	}
	for _, f := range fields {
		function, ok := read[reflect.Type](f)
		if !ok || function.Kind() != reflect.Func {
			return nil, false
		}
		functions = append(functions, function)
	}
	return functions, len(functions) > 0 || key.Group != ""
}

// keysOf returns the keys that a parameter asks for.
func keysOf(t reflect.Type, tag reflect.StructTag) []Key {
	if group, _, _ := strings.Cut(tag.Get("group"), ","); group != "" && t.Kind() == reflect.Slice {
		return []Key{{Type: t.Elem(), Group: group}}
	}
	if !dig.IsIn(t) {
		return []Key{{Type: t, Name: tag.Get("name")}}
	}
	var keys []Key
	for f := range t.Fields() {
		if f.IsExported() {
			keys = append(keys, keysOf(f.Type, f.Tag)...)
		}
	}
	return keys
}

// lookUp returns the entry for key in one of the scope's maps, or the zero Value.
func (a App) lookUp(mapName string, key Key) reflect.Value {
	entries := field(a.scope, mapName)
	if entries.Kind() != reflect.Map || entries.Len() == 0 {
		return reflect.Value{}
	}
	digKey := reflect.New(entries.Type().Key())
	set := func(name string, value any) bool {
		target := field(digKey, name)
		if !target.IsValid() || !reflect.TypeOf(value).AssignableTo(target.Type()) {
			return false
		}
		target.Set(reflect.ValueOf(value))
		return true
	}
	if !set("t", key.Type) || !set("name", key.Name) || !set("group", key.Group) {
		return reflect.Value{}
	}
	return entries.MapIndex(digKey.Elem())
}
