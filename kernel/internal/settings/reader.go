// Package settings reads a program's configuration. A [Reader] derives the keys from
// structs and knows the sources. Each call of [Reader.Read] reads all the sources again,
// and gives [Values] that never change.
//
// Every source is first turned into a tree of text (tree.go). A layer matches one
// source's tree to keys (layer.go), and only the value that wins for a key is decoded
// in full (decode.go). Package config describes the structs as users see them.
package settings

import (
	"errors"
	"fmt"
	"reflect"
	"slices"
	"sync"
)

// Reader holds the keys of one program and the sources of their values. Set, Read,
// Changed and Watches are safe for concurrent use. The other methods prepare it, and
// must be called before those.
type Reader struct {
	sections  []section
	keys      *keySet
	variables map[string]string // the name of each key, by its variable
	ignored   []string
	flags     map[string]*flagValue // of the keys that have a flag
	process   Process

	mu        sync.Mutex // guards the rest
	defaults  []assignment
	overrides []assignment
	read      files // as the latest Read found them
	polled    files // as the latest call of Changed found them
}

// Edit changes a reader's sources before they are read. kerneltest supplies one, which the
// kernel applies after the program's own.
type Edit func(*Reader) error

// section is one struct. Several may share a name.
type section struct {
	name     string
	defaults reflect.Value // they also fill the fields that are not keys
	keys     []*key
}

func (s section) id() SectionID { return SectionID{Name: s.name, Type: s.defaults.Type()} }

// assignment is one call of Set or SetDefault.
type assignment struct {
	name string
	tree any
}

// The sources of assignments, as messages name them.
const (
	sourceDefault = "kernel.Default"
	sourceSet     = "kernel.Set"
)

// Process is what a program was started with, apart from its flags.
type Process struct {
	Name        string
	Files       []string // each overrides those before it
	Directory   string   // where relative paths begin, even if the program leaves it
	Environment map[string]string
}

// NewReader returns a reader with no keys.
func NewReader() *Reader {
	return &Reader{keys: newKeySet(), variables: map[string]string{}, flags: map[string]*flagValue{}}
}

// Define adds the fields of a struct as the keys of a section, with their values as the
// defaults. The keys of the section with no name are at the top of the file.
func (r *Reader) Define(name string, defaults any) error {
	value := reflect.ValueOf(defaults)
	if value.Kind() != reflect.Struct {
		return fmt.Errorf("configuration section %q needs a struct, not %T", name, defaults)
	}
	section := section{name: name, defaults: value, keys: keysOf(value.Type(), name)}
	for _, k := range section.keys {
		if err := supported(k.typ, nil); err != nil {
			return fmt.Errorf("configuration key %s: %w", k.name, err)
		}
		if err := r.add(k); err != nil {
			return err
		}
	}
	r.sections = append(r.sections, section)
	return nil
}

func (r *Reader) add(k *key) error {
	switch {
	case !namePattern.MatchString(k.name):
		return fmt.Errorf("configuration key %q may hold only letters, digits, '-', '_' and '.'", k.name)
	case k.name == "config":
		return errors.New("configuration key config cannot be told apart from the name of the configuration file")
	case r.keys.byName[k.name] != nil:
		return fmt.Errorf("configuration key %s is defined twice", k.name)
	}
	other, clashes := r.variables[variable(k.name)]
	if !clashes {
		other, clashes = r.keys.sections[k.name]
	}
	for parent := range parents(k.name) {
		if p := r.keys.byName[parent]; p != nil && !p.optionalSection {
			other, clashes = parent, true
		}
	}
	if clashes {
		return fmt.Errorf("configuration keys %s and %s cannot be told apart", other, k.name)
	}
	r.variables[variable(k.name)] = k.name
	r.keys.add(k)
	return nil
}

// Ignore lets files hold keys that are not defined, if they have one of the names or are
// in a section that has.
func (r *Reader) Ignore(names ...string) error {
	for _, name := range names {
		if !namePattern.MatchString(name) {
			return fmt.Errorf("%q is not the name of a configuration key or section", name)
		}
	}
	r.ignored = append(r.ignored, names...)
	return nil
}

// UseProcess adds the files and the environment as sources.
func (r *Reader) UseProcess(p Process) { r.process = p }

// Set gives a key a value over every other source: one of the key's type, or the text
// for one. It counts from the next Read.
func (r *Reader) Set(name string, value any) error {
	return r.assign(&r.overrides, sourceSet, name, value)
}

// SetDefault replaces a key's default, which every source overrides.
func (r *Reader) SetDefault(name string, value any) error {
	return r.assign(&r.defaults, sourceDefault, name, value)
}

func (r *Reader) assign(list *[]assignment, source, name string, value any) error {
	added := assignment{name, newEncoder(false).encode(reflect.ValueOf(value))}
	if _, err := r.merge(r.layersOf([]assignment{added}, source), nil); err != nil {
		return err
	}
	r.mu.Lock()
	defer r.mu.Unlock()
	*list = append(slices.DeleteFunc(*list, func(a assignment) bool { return a.name == name }), added)
	return nil
}

// layersOf gives each assignment a layer of its own, so that the later of two wins.
func (r *Reader) layersOf(assignments []assignment, source string) []*layer {
	layers := make([]*layer, len(assignments))
	for i, a := range assignments {
		layers[i] = &layer{keys: r.keys, nullClears: true}
		layers[i].put(a.name, a.tree, source)
	}
	return layers
}

func (r *Reader) assignedLayers() (defaults, overrides []*layer) {
	r.mu.Lock()
	defer r.mu.Unlock()
	return r.layersOf(r.defaults, sourceDefault), r.layersOf(r.overrides, sourceSet)
}

// Declared returns the values that the program's code gives, through defaults and Set.
// It reads no file and validates nothing.
func (r *Reader) Declared() *Values {
	defaults, overrides := r.assignedLayers()
	settings, _ := r.merge(slices.Concat(defaults, overrides), nil) // each was checked when it was assigned
	return r.newValues(settings, nil)
}
