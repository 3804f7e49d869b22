// Package config derives a program's configuration keys, flags, variables and help
// from structs, and fills the structs from layered sources. Programs reach it
// through kernel.Config; they import it for [Secret], [URL] and [Size].
//
// Each exported field is a key, named in kebab case (DrainDelay is drain-delay).
// A nested struct adds a level, and an embedded one does not. Tags adjust that:
//
//	koanf:"name"    the key's name; "-" leaves the field out
//	help:"text"     its line in --help
//	oneof:"a b c"   the values that it accepts
//	secret:"true"   treat it as a Secret, whatever its type
//
// A field may be a string, bool, number, [time.Duration] or
// [encoding.TextUnmarshaler], or a pointer, slice, string-keyed map or struct of
// those. If the struct has a method Validate() error, that has the last word.
package config

import (
	"errors"
	"fmt"
	"maps"
	"reflect"
	"regexp"
	"slices"
	"strings"

	"github.com/knadh/koanf/providers/confmap"
	"github.com/knadh/koanf/v2"
)

// Store holds the keys of one program and their values. Each source that is loaded
// overrides those before it. Once loaded, it is safe for concurrent reading.
type Store struct {
	sections []section
	keys     map[string]*key
	values   *koanf.Koanf // of setting
}

// section is one struct. Several may share a name.
type section struct {
	name string
	base reflect.Value // the defaults, which also fill what is not a key
	keys []*key
}

type key struct {
	field
	fallback any  // the default, as a tree
	replaced bool // fallback is no longer what the struct holds
	fileFor  *key // set on the key that names the file holding a secret
}

// setting is a key's value, as a tree of strings, and where it came from.
type setting struct {
	Tree   any
	Source string
}

// New returns a store with no keys.
func New() *Store { return &Store{keys: map[string]*key{}, values: koanf.New(".")} }

var namePattern = regexp.MustCompile(`^[A-Za-z0-9][\w-]*(\.[A-Za-z0-9][\w-]*)*$`)

// Define adds the fields of a struct as the keys of a section, with their values
// as the defaults.
func (s *Store) Define(name string, defaults any) error {
	base := reflect.ValueOf(defaults)
	if base.Kind() != reflect.Struct {
		return fmt.Errorf("configuration section %q needs a struct, not %T", name, defaults)
	}
	sec := section{name: name, base: base}
	for _, f := range leaves(base.Type(), name+".", nil) {
		if err := supported(f.typ, nil); err != nil {
			return fmt.Errorf("configuration key %s: %w", f.name, err)
		}
		k := &key{field: f, fallback: encode(base.FieldByIndex(f.index), false)}
		sec.keys = append(sec.keys, k)
		if f.secret || f.typ == reflect.TypeFor[URL]() {
			file := field{name: f.name + "-file", typ: reflect.TypeFor[string](), help: "file that holds " + f.name}
			sec.keys = append(sec.keys, &key{field: file, fallback: "", fileFor: k})
		}
	}
	for _, k := range sec.keys {
		if err := s.claim(k); err != nil {
			return err
		}
	}
	s.sections = append(s.sections, sec)
	return nil
}

func (s *Store) claim(k *key) error {
	if !namePattern.MatchString(k.name) {
		return fmt.Errorf("configuration key %q may hold only letters, digits, '-', '_' and '.'", k.name)
	}
	for other := range s.keys {
		if other == k.name {
			return fmt.Errorf("configuration key %s is defined twice", k.name)
		}
		if variable(other) == variable(k.name) || strings.HasPrefix(other, k.name+".") || strings.HasPrefix(k.name, other+".") {
			return fmt.Errorf("configuration keys %s and %s cannot be told apart", other, k.name)
		}
	}
	s.keys[k.name] = k
	return nil
}

// Keys returns every key, sorted.
func (s *Store) Keys() []string { return slices.Sorted(maps.Keys(s.keys)) }

// IsSet reports whether any source has given the key a value.
func (s *Store) IsSet(name string) bool { return s.values.Exists(name) }

// Text returns the value in force of a key that holds one value, unmasked. It is
// empty if there is no such key.
func (s *Store) Text(name string) string {
	if k := s.keys[name]; k != nil {
		text, _ := s.setting(k).Tree.(string)
		return text
	}
	return ""
}

func (s *Store) setting(k *key) setting {
	if v, ok := s.values.Get(k.name).(setting); ok {
		return v
	}
	return setting{Tree: k.fallback}
}

// Set gives a key a value: one of the key's type, or the text for one.
func (s *Store) Set(name string, value any) error {
	l := s.newLayer()
	l.put(name, encode(reflect.ValueOf(value), false), "kernel.Set")
	return l.commit()
}

// SetDefault replaces a key's default, which every source overrides.
func (s *Store) SetDefault(name string, value any) error {
	l := s.newLayer()
	l.put(name, encode(reflect.ValueOf(value), false), "kernel.Default")
	for name, v := range l.settings {
		s.keys[name].fallback, s.keys[name].replaced = v.Tree, true
	}
	return errors.Join(l.errs...)
}

// Decode returns the values in force for the section that was defined with a T.
func Decode[T any](s *Store, name string) (T, error) {
	var out T
	for _, sec := range s.sections {
		if sec.name == name && sec.base.Type() == reflect.TypeFor[T]() {
			return out, s.fill(sec, reflect.ValueOf(&out).Elem())
		}
	}
	return out, fmt.Errorf("configuration section %q is not defined with a %T", name, out)
}

// Validate decodes every section, and returns all that is wrong.
func (s *Store) Validate() error {
	var errs []error
	for _, sec := range s.sections {
		errs = append(errs, s.fill(sec, reflect.New(sec.base.Type()).Elem()))
	}
	return errors.Join(errs...)
}

func (s *Store) fill(sec section, out reflect.Value) error {
	out.Set(sec.base)
	for _, k := range sec.keys {
		v := s.setting(k)
		if k.fileFor != nil || v.Source == "" && !k.replaced {
			continue
		}
		if err := k.decode(v.Tree, out.FieldByIndex(k.index)); err != nil {
			return fmt.Errorf("%s: %w", k.name, err)
		}
	}
	if v, ok := out.Addr().Interface().(interface{ Validate() error }); ok {
		if err := v.Validate(); err != nil {
			return s.blame(sec, err)
		}
	}
	return nil
}

// blame adds the source of each key that the error of a Validate method mentions.
func (s *Store) blame(sec section, err error) error {
	var sources []string
	for _, k := range sec.keys {
		if source := s.setting(k).Source; source != "" && strings.Contains(err.Error(), strings.TrimPrefix(k.name, sec.name+".")) {
			sources = append(sources, k.name+" is from "+source)
		}
	}
	if !strings.Contains(err.Error(), sec.name+".") {
		err = fmt.Errorf("%s: %w", sec.name, err)
	}
	if len(sources) == 0 {
		return err
	}
	return fmt.Errorf("%w (%s)", err, strings.Join(sources, "; "))
}

// layer gathers what one source says, and all that is wrong with it.
type layer struct {
	store    *Store
	settings map[string]setting
	errs     []error
}

// mostErrors bounds what is reported about one source.
const mostErrors = 20

func (s *Store) newLayer() *layer { return &layer{store: s, settings: map[string]setting{}} }

func (l *layer) put(name string, tree any, source string) {
	if len(l.errs) >= mostErrors {
		return
	}
	if err := l.tryPut(name, tree, source); err != nil {
		l.errs = append(l.errs, fmt.Errorf("%s: %w", source, err))
	}
}

func (l *layer) tryPut(name string, tree any, source string) (err error) {
	k := l.store.keys[name]
	if k == nil {
		return fmt.Errorf("unknown key %s%s", name, suggest(name, l.store.Keys()))
	}
	if _, err := k.parse(tree); err != nil {
		return fmt.Errorf("%s: %w", name, err)
	}
	if path, _ := tree.(string); k.fileFor != nil {
		if path == "" {
			return nil
		}
		if tree, err = readSecret(path); err != nil {
			return fmt.Errorf("%s: %w", name, err)
		}
		return l.tryPut(k.fileFor.name, tree, source)
	}
	if earlier, twice := l.settings[name]; twice {
		return fmt.Errorf("%s is also set by %s", name, earlier.Source)
	}
	l.settings[name] = setting{tree, source}
	return nil
}

func (l *layer) commit() error {
	if len(l.errs) > 0 || len(l.settings) == 0 {
		return errors.Join(l.errs...)
	}
	flat := make(map[string]any, len(l.settings))
	for name, v := range l.settings {
		flat[name] = v
	}
	return l.store.values.Load(confmap.Provider(flat, "."), nil)
}
