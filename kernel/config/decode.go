package config

import (
	"encoding"
	"errors"
	"fmt"
	"io/fs"
	"maps"
	"reflect"
	"slices"
	"strconv"
	"strings"
	"time"
)

// Every source is first turned into a tree: nil, a string, a []any or a
// map[string]any. Values therefore parse alike wherever they come from, and YAML
// never guesses that the text 1.10 is the number 1.1.

// parse turns a tree into a value for the field.
func (f field) parse(tree any) (reflect.Value, error) {
	out := reflect.New(f.typ).Elem()
	return out, f.decode(tree, out)
}

// decode replaces out, but for the fields of a struct that the tree does not mention.
func (f field) decode(tree any, out reflect.Value) error {
	if text, ok := tree.(string); ok && len(f.oneOf) > 0 && f.typ.Kind() == reflect.Slice {
		if items, err := splitText(text, true); err == nil {
			tree = items
		}
	}
	tree, err := f.choose(tree)
	if err == nil {
		err = decode(tree, out)
	}
	if err != nil && f.secret {
		return fmt.Errorf("the secret is not a valid %s", typeName(f.typ)) // the reason would quote it
	}
	return err
}

// choose holds a value, or each item of a list, to the field's oneof tag.
func (f field) choose(tree any) (_ any, err error) {
	switch tree := tree.(type) {
	case string:
		i := slices.IndexFunc(f.oneOf, func(v string) bool { return strings.EqualFold(v, strings.TrimSpace(tree)) })
		if i >= 0 {
			return f.oneOf[i], nil
		}
		if len(f.oneOf) > 0 {
			return nil, fmt.Errorf("%q is not one of %s%s", tree, strings.Join(f.oneOf, ", "), suggest(tree, f.oneOf))
		}
	case []any:
		items := make([]any, len(tree))
		for i := 0; i < len(tree) && err == nil; i++ {
			items[i], err = f.choose(tree[i])
		}
		return items, err
	}
	return tree, nil
}

func decode(tree any, out reflect.Value) error {
	t := out.Type()
	if tree == nil {
		out.SetZero()
		return nil
	}
	if !isComposite(t) {
		text, ok := tree.(string)
		if !ok {
			return fmt.Errorf("needs one %s, not a list or a section", typeName(t))
		}
		return decodeText(text, out)
	}
	if t.Kind() == reflect.Pointer {
		own := reflect.New(t.Elem()) // the default's may be shared
		if !out.IsNil() {
			own.Elem().Set(out.Elem())
		}
		out.Set(own)
		return decode(tree, out.Elem())
	}
	if text, ok := tree.(string); ok {
		var err error
		if tree, err = splitText(text, t.Kind() == reflect.Slice); err != nil {
			return err
		}
	}
	items, isList := tree.([]any)
	entries, _ := tree.(map[string]any)
	switch {
	case isList != (t.Kind() == reflect.Slice):
		return fmt.Errorf("needs a %s", typeName(t))
	case isList:
		return decodeList(items, out)
	case t.Kind() == reflect.Map:
		return decodeMap(entries, out)
	}
	return decodeStruct(entries, "", leaves(t, "", nil), out)
}

// splitText reads a list or a map from one line: "a,b", "k=v,l=w", or YAML's
// bracketed forms for values that hold commas or nest.
func splitText(text string, list bool) (any, error) {
	text = strings.TrimSpace(text)
	if strings.HasPrefix(text, "[") && strings.HasSuffix(text, "]") || strings.HasPrefix(text, "{") {
		node, err := parseYAML([]byte(text))
		if err != nil {
			return nil, err
		}
		return treeOf(node), nil
	}
	items, entries := []any{}, map[string]any{}
	for item := range strings.SplitSeq(text, ",") {
		name, value, isPair := strings.Cut(item, "=")
		switch item = strings.TrimSpace(item); {
		case item == "":
		case list:
			items = append(items, item)
		case isPair:
			entries[strings.TrimSpace(name)] = strings.TrimSpace(value)
		default:
			return nil, errors.New("needs entries of the form name=value")
		}
	}
	if list {
		return items, nil
	}
	return entries, nil
}

func decodeList(items []any, out reflect.Value) error {
	out.Set(reflect.MakeSlice(out.Type(), len(items), len(items)))
	for i, item := range items {
		if err := decode(item, out.Index(i)); err != nil {
			return fmt.Errorf("item %d: %w", i+1, err)
		}
	}
	return nil
}

func decodeMap(entries map[string]any, out reflect.Value) error {
	t := out.Type()
	out.Set(reflect.MakeMapWithSize(t, len(entries)))
	for _, name := range slices.Sorted(maps.Keys(entries)) {
		value := reflect.New(t.Elem()).Elem()
		if err := decode(entries[name], value); err != nil {
			return fmt.Errorf("%s: %w", name, err)
		}
		out.SetMapIndex(reflect.ValueOf(name).Convert(t.Key()), value)
	}
	return nil
}

func decodeStruct(entries map[string]any, prefix string, fields []field, out reflect.Value) error {
	var names []string
	for _, f := range fields {
		names = append(names, f.name)
	}
	for _, short := range slices.Sorted(maps.Keys(entries)) {
		name := prefix + short
		if i := slices.Index(names, name); i >= 0 {
			if entries[short] == nil {
				continue
			}
			if err := fields[i].decode(entries[short], out.FieldByIndex(fields[i].index)); err != nil {
				return fmt.Errorf("%s: %w", name, err)
			}
		} else if nested, ok := entries[short].(map[string]any); !ok {
			return fmt.Errorf("unknown key %s%s", name, suggest(name, names))
		} else if err := decodeStruct(nested, name+".", fields, out); err != nil {
			return err
		}
	}
	return nil
}

func decodeText(text string, out reflect.Value) (err error) {
	t, trimmed := out.Type(), strings.TrimSpace(text)
	switch {
	case isText(t):
		out.SetZero()
		into, _ := out.Addr().Interface().(encoding.TextUnmarshaler)
		return into.UnmarshalText([]byte(text))
	case t == reflect.TypeFor[time.Duration]():
		return decodeDuration(trimmed, out)
	case t.Kind() == reflect.String:
		out.SetString(text)
	case t.Kind() == reflect.Bool:
		on := slices.Contains([]string{"true", "yes", "on", "1"}, strings.ToLower(trimmed))
		if !on && !slices.Contains([]string{"false", "no", "off", "0"}, strings.ToLower(trimmed)) {
			return fmt.Errorf("%q is neither true nor false", text)
		}
		out.SetBool(on)
	case out.CanInt():
		var n int64
		n, err = strconv.ParseInt(strings.ReplaceAll(trimmed, "_", ""), 10, t.Bits())
		out.SetInt(n)
	case out.CanUint():
		var n uint64
		if t == reflect.TypeFor[fs.FileMode]() {
			n, err = strconv.ParseUint(strings.TrimPrefix(trimmed, "0o"), 8, t.Bits())
		} else {
			n, err = strconv.ParseUint(strings.ReplaceAll(trimmed, "_", ""), 10, t.Bits())
		}
		out.SetUint(n)
	default:
		var x float64
		x, err = strconv.ParseFloat(trimmed, t.Bits())
		out.SetFloat(x)
	}
	if err != nil {
		return fmt.Errorf("%q is not a valid %v: %w", text, t.Kind(), errors.Unwrap(err))
	}
	return nil
}

func decodeDuration(text string, out reflect.Value) error {
	d, err := time.ParseDuration(text)
	if err == nil {
		out.SetInt(int64(d))
		return nil
	}
	if _, err := time.ParseDuration(text + "s"); err == nil && !strings.ContainsAny(text, "hmsnu") {
		return fmt.Errorf("the duration %q needs a unit, as in %ss or %sms", text, text, text)
	}
	return fmt.Errorf("%q is not a duration such as 500ms, 30s or 1h30m", text)
}

func typeName(t reflect.Type) string {
	switch {
	case t == reflect.TypeFor[time.Duration]():
		return "duration"
	case t == reflect.TypeFor[Size]():
		return "size"
	case isText(t):
		return "string"
	case t.Kind() == reflect.Pointer:
		return typeName(t.Elem())
	case t.Kind() == reflect.Slice:
		return "list"
	case isComposite(t):
		return "map"
	}
	return strings.TrimRight(t.Kind().String(), "0123456789")
}
