package settings

import (
	"encoding"
	"fmt"
	"net/url"
	"reflect"
	"slices"
	"strings"
	"time"

	"github.com/keelson/keelson/kernel/config"
)

// pointee returns what t points to, or t if it is no pointer.
func pointee(t reflect.Type) reflect.Type {
	if t.Kind() == reflect.Pointer {
		return t.Elem()
	}
	return t
}

func isURL(t reflect.Type) bool {
	return pointee(t) == reflect.TypeFor[config.URL]() || pointee(t) == reflect.TypeFor[url.URL]()
}

func isUnmarshaler(t reflect.Type) bool {
	return reflect.PointerTo(t).Implements(reflect.TypeFor[encoding.TextUnmarshaler]())
}

func isAny(t reflect.Type) bool { return t.Kind() == reflect.Interface && t.NumMethod() == 0 }

// isScalar reports whether a value of t is written as one piece of text.
func isScalar(t reflect.Type) bool {
	kind := t.Kind()
	return kind == reflect.String || kind >= reflect.Bool && kind <= reflect.Float64 ||
		t == reflect.TypeFor[url.URL]() || t == reflect.TypeFor[*time.Location]() || isUnmarshaler(t)
}

// isStruct reports whether t is a struct that is written field by field.
func isStruct(t reflect.Type) bool {
	return t.Kind() == reflect.Struct && t != reflect.TypeFor[time.Location]() && !isScalar(t)
}

// supported returns why values of t cannot be configured, if they cannot.
func supported(t reflect.Type, outer []reflect.Type) error {
	switch kind := t.Kind(); {
	case isScalar(t), isAny(t), slices.Contains(outer, t):
		return nil
	case kind == reflect.Pointer, kind == reflect.Slice, kind == reflect.Map && t.Key().Kind() == reflect.String:
		return supported(t.Elem(), append(outer, t))
	case isStruct(t) && (t.NumField() == 0 || len(keysOf(t, "")) > 0):
		for _, k := range keysOf(t, "") {
			if err := supported(k.typ, append(outer, t)); err != nil {
				return err
			}
		}
		return nil
	}
	return fmt.Errorf("a %v cannot be configured (tag the field `koanf:\"-\"` to leave it out)", t)
}

func typeName(t reflect.Type) string {
	switch {
	case t == reflect.TypeFor[time.Duration]():
		return "duration"
	case t == reflect.TypeFor[config.Size]():
		return "size"
	case isScalar(t) && (isUnmarshaler(t) || t.Kind() == reflect.Struct || t.Kind() == reflect.Pointer):
		return "string"
	case isScalar(t):
		return strings.TrimRight(t.Kind().String(), "0123456789")
	case t.Kind() == reflect.Pointer:
		return typeName(t.Elem())
	case t.Kind() == reflect.Slice:
		return "list"
	case isAny(t):
		return "value"
	}
	return "map"
}
