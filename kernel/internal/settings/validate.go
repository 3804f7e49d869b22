package settings

import (
	"cmp"
	"errors"
	"fmt"
	"reflect"
	"slices"
	"strings"

	"github.com/keelson/keelson/lifecycle"
)

type validator interface{ Validate() error }

// validate calls every Validate method in every section. One that panics refuses the
// values, because a reload must not end the program.
func (v *Values) validate() error {
	var errs []error
	for i, section := range v.reader.sections {
		if err := <-lifecycle.Go(func() error { return validate(v.sections[i], false) }); err != nil {
			errs = append(errs, v.addSources(section, err))
		}
	}
	return errors.Join(errs...)
}

// validate calls the Validate methods in an addressable value, innermost first. An embedded
// value's method is promoted to the struct around it or replaced there, so it is not called
// a second time.
func validate(v reflect.Value, promoted bool) error {
	if err := validateParts(v); err != nil {
		return err
	}
	if promoted || !v.CanInterface() {
		return nil
	}
	if value, ok := v.Addr().Interface().(validator); ok {
		return value.Validate()
	}
	return nil
}

func validateParts(v reflect.Value) error {
	switch {
	case v.IsZero() && v.Kind() != reflect.Struct, isScalar(v.Type()):
	case v.Kind() == reflect.Pointer:
		return validate(v.Elem(), false)
	case v.Kind() == reflect.Slice:
		for i := range v.Len() {
			if err := validate(v.Index(i), false); err != nil {
				return fmt.Errorf("item %d: %w", i+1, err)
			}
		}
	case v.Kind() == reflect.Map:
		names := v.MapKeys()
		slices.SortFunc(names, func(a, b reflect.Value) int { return cmp.Compare(a.String(), b.String()) })
		for _, name := range names {
			value := reflect.New(v.Type().Elem()).Elem() // a map's own values have no address
			value.Set(v.MapIndex(name))
			if err := validate(value, false); err != nil {
				return fmt.Errorf("%s: %w", showName(name.String()), err)
			}
			v.SetMapIndex(name, value)
		}
	case v.Kind() == reflect.Struct:
		return validateFields(v)
	}
	return nil
}

func validateFields(v reflect.Value) error {
	hasMethod := v.Addr().Type().Implements(reflect.TypeFor[validator]())
	for f, field := range v.Fields() {
		if f.Anonymous {
			field = reflect.Indirect(field)
		}
		if !isIncluded(f) || !field.IsValid() {
			continue
		}
		if err := validate(field, f.Anonymous && hasMethod); err != nil {
			if name, addsLevel := nameOf(f); addsLevel {
				return fmt.Errorf("%s: %w", name, err)
			}
			return err
		}
	}
	return nil
}

// addSources adds the section's name to the error of a Validate method, and the source of
// each key that the error mentions.
func (v *Values) addSources(section section, err error) error {
	var sources []string
	for _, k := range section.keys {
		lastPart := k.name[strings.LastIndex(k.name, ".")+1:]
		if v.IsSet(k.name) && !k.optionalSection && strings.Contains(err.Error(), lastPart) {
			sources = append(sources, k.name+" is from "+v.settings[k.name].source)
		}
	}
	if section.name != "" && !strings.Contains(err.Error(), section.name+".") {
		err = fmt.Errorf("%s: %w", section.name, err)
	}
	if len(sources) == 0 {
		return err
	}
	return fmt.Errorf("%w (%s)", err, strings.Join(sources, "; "))
}
