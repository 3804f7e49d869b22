package settings

import (
	"fmt"
	"maps"
	"reflect"
	"slices"
	"strings"
)

// Change is a key whose value differs between two readings.
type Change struct {
	Key      string
	From, To string // masked
	Section  SectionID
	Fixed    bool // the key is tagged to keep its value until the program restarts
}

// ChangesTo returns the keys whose values differ in next, sorted. A value that is only
// written differently, or comes from another source, has not changed.
func (v *Values) ChangesTo(next *Values) []Change {
	var changes []Change
	encoder := newEncoder(true)
	for i, section := range v.reader.sections {
		for _, k := range section.keys {
			from, to := k.fieldOrZero(v.sections[i]), k.fieldOrZero(next.sections[i])
			switch {
			case k.fileFor != nil:
				continue
			case k.optionalSection:
				if from.IsNil() == to.IsNil() {
					continue
				}
			// The text is compared too, because a value that holds a function never equals another.
			case reflect.DeepEqual(v.settings[k.name].written, next.settings[k.name].written), reflect.DeepEqual(from.Interface(), to.Interface()):
				continue
			}
			changes = append(changes, Change{Key: k.name, From: encoder.describe(k, from), To: encoder.describe(k, to), Section: section.id(), Fixed: k.fixed})
		}
	}
	slices.SortFunc(changes, func(a, b Change) int { return strings.Compare(a.Key, b.Key) })
	return changes
}

func (k *key) fieldOrZero(of reflect.Value) reflect.Value {
	if field := k.field(of); field.IsValid() {
		return field
	}
	return reflect.Zero(k.typ)
}

// describe returns a value for the log and the status. Many more people read those than the
// file, so it also masks what only looks like a secret.
func (e encoder) describe(k *key, value reflect.Value) string {
	const maxShown = 200
	if k.optionalSection && !value.IsNil() {
		return "{}" // its keys have changes of their own
	}
	text := oneLine(maskUndeclared(k.name, e.encodeKey(k, value)))
	if len(text) > maxShown {
		return strings.ToValidUTF8(text[:maxShown], "") + "..."
	}
	return text
}

// Keeping returns v, but with the values that some keys have in earlier. It validates that
// mixture.
func (v *Values) Keeping(earlier *Values, keys []string) (*Values, error) {
	if len(keys) == 0 {
		return v, nil
	}
	settings := maps.Clone(v.settings)
	for _, name := range keys {
		delete(settings, name)
		if s, ok := earlier.settings[name]; ok {
			settings[name] = s
		}
	}
	mixed := v.reader.newValues(settings, v.files)
	if err := mixed.validate(); err != nil {
		return nil, fmt.Errorf("while %s cannot change until the program restarts: %w", strings.Join(keys, ", "), err)
	}
	return mixed, nil
}

// CheckWhole returns an error if a file looks as if its writer had not finished, compared
// with what it held earlier. Such a file can be valid, and would reset the missing keys to
// their defaults.
func (v *Values) CheckWhole(earlier *Values) error {
	for _, path := range slices.Sorted(maps.Keys(v.files)) {
		before, now := earlier.files[path].text, v.files[path].text
		rest, isBeginning := strings.CutPrefix(before, now)
		switch {
		case strings.TrimSpace(now) == "" && strings.TrimSpace(before) != "":
			return fmt.Errorf("%s is empty (to go back to the defaults, write {} in it)", path)
		case isBeginning && strings.TrimSpace(rest) != "" && strings.HasSuffix(before, "\n") && !strings.HasSuffix(now, "\n"):
			return fmt.Errorf("%s looks half written: it is the beginning of its earlier text, and stops inside a line (if it is whole, end it with a newline)", path)
		}
	}
	return nil
}
