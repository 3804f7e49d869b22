package config

import (
	"cmp"
	"encoding"
	"fmt"
	"reflect"
	"regexp"
	"slices"
	"strings"

	"github.com/agnivade/levenshtein"
)

// field is a struct field that holds a value, as opposed to more fields.
type field struct {
	name   string
	index  []int
	typ    reflect.Type
	help   string
	oneOf  []string
	secret bool
}

// leaves lists the fields of a struct and of the structs in it, by dotted name.
func leaves(t reflect.Type, prefix string, index []int) []field {
	var fields []field
	for f := range t.Fields() {
		tag, flag, _ := strings.Cut(f.Tag.Get("koanf"), ",")
		if tag == "-" || !f.IsExported() && (!f.Anonymous || !isGroup(f.Type)) {
			continue
		}
		name, at := prefix+cmp.Or(tag, kebab(f.Name)), slices.Concat(index, f.Index)
		switch {
		case isGroup(f.Type) && tag == "" && (f.Anonymous || flag == "squash"):
			fields = append(fields, leaves(f.Type, prefix, at)...)
		case isGroup(f.Type):
			fields = append(fields, leaves(f.Type, name+".", at)...)
		default:
			fields = append(fields, field{
				name: name, index: at, typ: f.Type, help: f.Tag.Get("help"), oneOf: strings.Fields(f.Tag.Get("oneof")),
				secret: f.Tag.Get("secret") == "true" || f.Type == reflect.TypeFor[Secret](),
			})
		}
	}
	return fields
}

func isText(t reflect.Type) bool {
	return reflect.PointerTo(t).Implements(reflect.TypeFor[encoding.TextUnmarshaler]())
}

func isGroup(t reflect.Type) bool { return t.Kind() == reflect.Struct && !isText(t) }

func isComposite(t reflect.Type) bool {
	return !isText(t) && slices.Contains([]reflect.Kind{reflect.Slice, reflect.Map, reflect.Struct, reflect.Pointer}, t.Kind())
}

// supported returns why values of t cannot be configured, if they cannot.
func supported(t reflect.Type, within []reflect.Type) error {
	switch kind := t.Kind(); {
	case isText(t), kind == reflect.String, kind >= reflect.Bool && kind <= reflect.Float64, slices.Contains(within, t):
		return nil
	case kind == reflect.Pointer, kind == reflect.Slice, kind == reflect.Map && t.Key().Kind() == reflect.String:
		return supported(t.Elem(), append(within, t))
	case kind == reflect.Struct && (t.NumField() == 0 || len(leaves(t, "", nil)) > 0):
		for _, f := range leaves(t, "", nil) {
			if err := supported(f.typ, append(within, t)); err != nil {
				return err
			}
		}
		return nil
	}
	return fmt.Errorf("a %v cannot be configured (tag the field `koanf:\"-\"` to leave it out)", t)
}

var (
	wordStart    = regexp.MustCompile(`([a-z0-9])([A-Z])`)
	afterAcronym = regexp.MustCompile(`([A-Z])([A-Z](?:[a-rt-z]|s[a-z]))`) // but not the plural in URLs
	notVariable  = regexp.MustCompile(`[^A-Z0-9]`)
)

func kebab(name string) string {
	return strings.ToLower(wordStart.ReplaceAllString(afterAcronym.ReplaceAllString(name, "$1-$2"), "$1-$2"))
}

// variable spells a dotted name as an environment variable.
func variable(name string) string { return notVariable.ReplaceAllString(strings.ToUpper(name), "_") }

// Nearest returns the valid name that is closest to name, or "" if there are none.
func Nearest(name string, valid []string) string {
	if len(valid) == 0 {
		return ""
	}
	name = strings.ToLower(name[:min(len(name), 200)])
	distance := func(v string) int {
		if strings.HasSuffix(v, "."+name) { // the section was left out
			return 1 - 2*len(name)
		}
		// A shared beginning counts, or the shortest name would be nearest to every guess.
		shared := 0
		for shared < min(len(name), len(v)) && name[shared] == v[shared] {
			shared++
		}
		return levenshtein.ComputeDistance(name, v) - 2*shared
	}
	return slices.MinFunc(valid, func(a, b string) int { return cmp.Compare(distance(a), distance(b)) })
}

func suggest(name string, valid []string) string {
	if nearest := Nearest(name, valid); nearest != "" {
		return fmt.Sprintf(" (the nearest is %s)", nearest)
	}
	return ""
}
