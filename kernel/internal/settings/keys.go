package settings

import (
	"cmp"
	"maps"
	"reflect"
	"slices"
	"strings"

	"github.com/keelson/keelson/kernel/config"
)

// key is a struct field that a source can name.
type key struct {
	name   string // dotted
	index  []int  // the path to the field, which may pass through pointers
	typ    reflect.Type
	help   string
	oneOf  []string
	secret bool
	fixed  bool // it keeps its value until the program restarts

	// optionalSection marks a pointer to a struct. The struct's fields are keys too, and
	// setting any of them allocates it.
	optionalSection bool
	// fileFor marks the "-file" twin of a secret, and is the secret's own key.
	fileFor *key
}

// target returns the key that gets the value when k is set.
func (k *key) target() *key { return cmp.Or(k.fileFor, k) }

func (k *key) typeName() string {
	if k.fileFor != nil {
		return "string"
	}
	return typeName(k.typ)
}

// holdsText reports whether any text at all is a valid value.
func (k *key) holdsText() bool {
	return k.fileFor != nil || len(k.oneOf) == 0 && pointee(k.typ).Kind() == reflect.String
}

// field returns the key's field of a struct, or the zero Value if it is in an optional
// section that is absent.
func (k *key) field(of reflect.Value) reflect.Value {
	field, _ := of.FieldByIndexErr(k.index)
	return field
}

// allocate returns the key's field of a struct, and allocates the sections around it.
func (k *key) allocate(v reflect.Value) reflect.Value {
	for _, i := range k.index {
		if v.Kind() == reflect.Pointer && v.IsNil() {
			v.Set(reflect.New(v.Type().Elem()))
		}
		v = reflect.Indirect(v).Field(i)
	}
	return v
}

// store sets the key's field of a struct. An optional section that is present already
// keeps its fields.
func (k *key) store(into, value reflect.Value) {
	field := k.allocate(into)
	if !k.optionalSection || field.IsNil() || value.IsNil() {
		field.Set(value)
	}
}

// keysOf lists the keys of a struct in the order of its fields, each secret followed by
// its twin. A field that has the twin's name takes its place.
func keysOf(t reflect.Type, section string) []*key {
	fields := fieldsOf(t, key{name: section}, nil)
	var keys []*key
	for _, k := range fields {
		keys = append(keys, k)
		if k.optionalSection || !k.secret && !isURL(k.typ) {
			continue
		}
		twin := &key{name: k.name + "-file", index: k.index, typ: k.typ, help: "file that holds " + k.name, fileFor: k}
		if !slices.ContainsFunc(fields, func(other *key) bool { return other.name == twin.name }) {
			keys = append(keys, twin)
		}
	}
	return keys
}

// fieldsOf lists the fields of a struct and of the structs in it. outer holds the types
// around t: a pointer back to one of them is a single key, or the list would have no end.
func fieldsOf(t reflect.Type, parent key, outer []reflect.Type) []*key {
	outer = append(outer, t)
	var keys []*key
	for f := range t.Fields() {
		if !isIncluded(f) {
			continue
		}
		name, addsLevel := nameOf(f)
		k := &key{
			name: join(parent.name, name), index: slices.Concat(parent.index, f.Index), typ: f.Type,
			help: f.Tag.Get("help"), oneOf: strings.Fields(f.Tag.Get("oneof")),
			secret: parent.secret || f.Tag.Get("secret") == "true" || pointee(f.Type) == reflect.TypeFor[config.Secret](),
			fixed:  parent.fixed || f.Tag.Get("live") == "false",
		}
		inner := pointee(f.Type)
		if !isStruct(inner) || slices.Contains(outer, inner) {
			keys = append(keys, k)
			continue
		}
		if !addsLevel {
			k.name = parent.name
		} else if f.Type != inner {
			k.optionalSection = true
			keys = append(keys, k)
		}
		keys = append(keys, fieldsOf(inner, *k, outer)...)
	}
	return keys
}

// nameOf returns the part that a field adds to a key's name, and whether a struct in
// that field adds a level.
func nameOf(f reflect.StructField) (name string, addsLevel bool) {
	tag, option, _ := strings.Cut(f.Tag.Get("koanf"), ",")
	if tag != "" {
		return tag, true
	}
	return kebab(f.Name), !f.Anonymous && option != "squash"
}

// isIncluded reports whether a field belongs to the configuration.
func isIncluded(f reflect.StructField) bool {
	tag, _, _ := strings.Cut(f.Tag.Get("koanf"), ",")
	return tag != "-" && (f.IsExported() || f.Anonymous && isStruct(f.Type))
}

// keySet finds the keys of a program, or of a struct in a list or a map.
type keySet struct {
	list     []*key
	byName   map[string]*key
	sections map[string]string // the first key in each section, by the section's name
}

func newKeySet() *keySet { return &keySet{byName: map[string]*key{}, sections: map[string]string{}} }

func (s *keySet) add(k *key) {
	s.list = append(s.list, k)
	s.byName[k.name] = k
	for parent := range parents(k.name) {
		s.sections[parent] = cmp.Or(s.sections[parent], k.name)
	}
}

func (s *keySet) names() []string { return slices.Sorted(maps.Keys(s.byName)) }

// keyCache saves working out a struct's keys for each item of a long list.
type keyCache map[reflect.Type]*keySet

func (c keyCache) of(t reflect.Type) *keySet {
	if c[t] == nil {
		c[t] = newKeySet()
		for _, k := range keysOf(t, "") {
			c[t].add(k)
		}
	}
	return c[t]
}
