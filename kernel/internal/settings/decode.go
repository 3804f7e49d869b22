package settings

import (
	"errors"
	"fmt"
	"reflect"
	"slices"
	"strconv"
	"strings"
)

// decoder turns the tree of one key into a Go value.
type decoder struct {
	keys    keyCache
	opener  *opener  // if nil, the files that "-file" keys name are not read
	secrets []string // what was read from those files
	depth   int
}

// decodeKey decodes into out, which is the zero value of the key's type.
func (d *decoder) decodeKey(k *key, tree any, out reflect.Value) error {
	if lost, ok := tree.(lostText); ok {
		return lost.error()
	}
	if k.fileFor != nil {
		return d.decodeFile(k.fileFor, tree, out)
	}
	tree, err := k.matchOneOf(tree)
	if err == nil {
		err = d.decode(tree, out)
	}
	if err != nil && k.secret {
		return fmt.Errorf("the secret is not a valid %s", k.typeName()) // the reason could quote it
	}
	return err
}

func (d *decoder) decodeFile(k *key, tree any, out reflect.Value) error {
	path, isText := textOf(tree)
	if !isText {
		return errors.New("needs the name of one file, not a list or a section")
	}
	if d.opener == nil {
		return nil
	}
	secret, err := d.opener.secret(path)
	if err != nil {
		return err
	}
	d.secrets = append(d.secrets, secret)
	return d.decodeKey(k, secret, out)
}

// matchOneOf holds a value, or each item of a list, to the key's oneof tag, and returns it
// as the tag spells it.
func (k *key) matchOneOf(tree any) (any, error) {
	if len(k.oneOf) == 0 {
		return tree, nil
	}
	if k.typeName() != "list" {
		return k.matchItem(tree)
	}
	tree, err := splitText(tree, true)
	items, isList := tree.([]any)
	if !isList {
		return tree, err
	}
	matched := make([]any, len(items))
	for i := 0; i < len(items) && err == nil; i++ {
		matched[i], err = k.matchItem(items[i])
	}
	return matched, err
}

func (k *key) matchItem(tree any) (any, error) {
	text, isText := textOf(tree)
	if !isText {
		return tree, nil
	}
	i := slices.IndexFunc(k.oneOf, func(v string) bool { return strings.EqualFold(v, strings.TrimSpace(text)) })
	if i < 0 {
		return nil, fmt.Errorf("%s is not one of %s%s", showText(text), strings.Join(k.oneOf, ", "), suggest(text, k.oneOf))
	}
	return k.oneOf[i], nil
}

func (d *decoder) decode(tree any, out reflect.Value) error {
	// YAML has its own bound, but text in brackets is parsed again at each level.
	d.depth++
	defer func() { d.depth-- }()
	if d.depth > 2*maxDepth {
		return fmt.Errorf("values nest deeper than the limit of %d levels", maxDepth)
	}
	t := out.Type()
	if lost, ok := tree.(lostText); ok {
		if pointee(t).Kind() == reflect.String || isAny(t) {
			return lost.error()
		}
		tree = nil
	}
	switch {
	case tree == nil:
		return nil
	case isScalar(t):
		text, isText := textOf(tree)
		if !isText {
			return fmt.Errorf("needs one %s, not a list or a section", typeName(t))
		}
		return decodeScalar(text, out)
	case isAny(t):
		return d.decodeAny(tree, out)
	case t.Kind() == reflect.Pointer:
		out.Set(reflect.New(t.Elem()))
		return d.decode(tree, out.Elem())
	}
	tree, err := splitText(tree, t.Kind() == reflect.Slice)
	if err != nil {
		return err
	}
	items, isList := tree.([]any)
	entries, isMapping := tree.(mapping)
	switch {
	case isList && t.Kind() == reflect.Slice:
		return d.decodeList(items, out)
	case isMapping && t.Kind() == reflect.Map:
		return d.decodeMap(entries, out)
	case isMapping && t.Kind() == reflect.Struct:
		return d.decodeStruct(entries, out)
	}
	return fmt.Errorf("needs a %s", typeName(t))
}

// decodeElement decodes an item of a list or a value of a map. An empty one that should be
// a pointer to a struct is an empty struct, because nobody checks such a pointer for nil.
func (d *decoder) decodeElement(tree any, out reflect.Value) error {
	if t := out.Type(); t.Kind() == reflect.Pointer && isStruct(t.Elem()) {
		out.Set(reflect.New(t.Elem()))
	}
	return d.decode(tree, out)
}

func (d *decoder) decodeList(items []any, out reflect.Value) error {
	out.Set(reflect.MakeSlice(out.Type(), len(items), len(items)))
	for i, item := range items {
		if err := d.decodeElement(item, out.Index(i)); err != nil {
			return fmt.Errorf("item %d: %w", i+1, err)
		}
	}
	return nil
}

func (d *decoder) decodeMap(entries mapping, out reflect.Value) error {
	t := out.Type()
	out.Set(reflect.MakeMapWithSize(t, len(entries)))
	for _, e := range entries {
		value := reflect.New(t.Elem()).Elem()
		if err := d.decodeElement(e.value, value); err != nil {
			return fmt.Errorf("%s: %w", showName(e.name), err)
		}
		out.SetMapIndex(reflect.ValueOf(e.name).Convert(t.Key()), value)
	}
	return nil
}

func (d *decoder) decodeStruct(entries mapping, out reflect.Value) error {
	l := &layer{keys: d.keys.of(out.Type())}
	l.putEntries("", entries, "")
	if len(l.errs) > 0 {
		return l.errs[0]
	}
	for _, c := range l.choices {
		value := reflect.New(c.key.typ).Elem()
		if err := d.decodeKey(c.key, c.tree, value); err != nil {
			return fmt.Errorf("%s: %w", c.key.name, err)
		}
		c.key.store(out, value)
	}
	return nil
}

// decodeAny fills a value of type any.
func (d *decoder) decodeAny(tree any, out reflect.Value) error {
	var value reflect.Value
	var err error
	switch tree := tree.(type) {
	case []any:
		value = reflect.New(reflect.TypeFor[[]any]()).Elem()
		err = d.decodeList(tree, value)
	case mapping:
		value = reflect.New(reflect.TypeFor[map[string]any]()).Elem()
		err = d.decodeMap(tree, value)
	case literal:
		value = reflect.ValueOf(literalValue(string(tree)))
	default:
		value = reflect.ValueOf(tree)
	}
	out.Set(value)
	return err
}

// literalValue returns a bool, an int or a float64 if that loses nothing of what was
// written, and otherwise the text: 1.10 may be a version, and 007 an id.
func literalValue(text string) any {
	if strings.EqualFold(text, "true") || strings.EqualFold(text, "false") {
		return strings.EqualFold(text, "true")
	}
	digits := wholeNumber(text)
	if n, err := strconv.Atoi(digits); err == nil && strconv.Itoa(n) == digits && !strings.HasSuffix(text, ".0") {
		return n
	}
	if x, err := strconv.ParseFloat(text, 64); err == nil {
		plain := strconv.FormatFloat(x, 'f', -1, 64)
		if text == plain || text == plain+".0" || text == strconv.FormatFloat(x, 'e', -1, 64) {
			return x
		}
	}
	return text
}
