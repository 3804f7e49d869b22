package settings

import (
	"fmt"
	"reflect"
	"slices"

	"github.com/keelson/keelson/kernel/internal/live"
)

// Values is the configuration at one moment. It never changes.
type Values struct {
	reader   *Reader
	settings map[string]setting // by key; one that has its struct's default is absent
	sections []reflect.Value    // in the order of the reader's sections
	files    files
}

// setting is the value that won for a key.
type setting struct {
	value   reflect.Value
	source  string
	written written
}

// written is what a value was decoded from.
type written struct {
	tree    any
	secrets []string
}

func (r *Reader) newValues(settings map[string]setting, files files) *Values {
	v := &Values{reader: r, settings: settings, files: files}
	for _, section := range r.sections {
		out := clone(section.defaults)
		for _, k := range section.keys {
			if s, ok := settings[k.name]; ok {
				k.store(out, clone(s.value))
			}
		}
		v.sections = append(v.sections, out)
	}
	return v
}

// fields yields each key with its field, which is the zero Value in an optional section
// that is absent.
func (v *Values) fields(yield func(*key, reflect.Value) bool) {
	for i, section := range v.reader.sections {
		for _, k := range section.keys {
			if !yield(k, k.field(v.sections[i])) {
				return
			}
		}
	}
}

// Keys returns every key, sorted, except those in an optional section that is absent.
func (v *Values) Keys() []string {
	var names []string
	for k, field := range v.fields {
		if field.IsValid() {
			names = append(names, k.name)
		}
	}
	slices.Sort(names)
	return names
}

// IsSet reports whether a source has given the key a value. A default does not count.
func (v *Values) IsSet(name string) bool {
	s, ok := v.settings[name]
	return ok && s.source != sourceDefault
}

// Text returns the value of a key that holds one value, unmasked. It is empty if there is
// no such key.
func (v *Values) Text(name string) string {
	for k, field := range v.fields {
		if k.name == name && k.fileFor == nil {
			text, _ := textOf(newEncoder(false).encodeKey(k, field))
			return text
		}
	}
	return ""
}

// SectionID identifies the struct of a section.
type SectionID = live.SectionID

// Section returns a copy of a section's struct.
func (v *Values) Section(id SectionID) (any, error) {
	for i, section := range v.reader.sections {
		if section.id() == id {
			return clone(v.sections[i]).Interface(), nil
		}
	}
	return nil, fmt.Errorf("configuration section %q is not defined with a %v", id.Name, id.Type)
}
