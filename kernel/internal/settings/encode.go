package settings

import (
	"cmp"
	"fmt"
	"reflect"
	"regexp"
	"slices"
	"strconv"
	"strings"

	"github.com/keelson/keelson/kernel/config"
)

// mask stands for a secret.
const mask = "****"

// encoder turns a Go value into the tree that decodes to it or, if it masks, into one that
// is safe to show.
type encoder struct {
	keys  keyCache
	masks bool
}

func newEncoder(masks bool) encoder { return encoder{keys: keyCache{}, masks: masks} }

func (e encoder) encodeKey(k *key, v reflect.Value) any {
	if !v.IsValid() || len(k.oneOf) > 0 && v.Kind() == reflect.String && v.IsZero() { // "" is not one of them
		return nil
	}
	if e.masks && k.secret && !k.optionalSection && !v.IsZero() {
		return mask
	}
	if e.masks && (isAny(k.typ) || k.typ.Kind() == reflect.Map) {
		return maskUndeclared(k.name, e.encode(v))
	}
	return e.encode(v)
}

func (e encoder) encode(v reflect.Value) any {
	if !v.IsValid() {
		return nil
	}
	t, kind := v.Type(), v.Kind()
	switch {
	case (kind == reflect.Pointer || kind == reflect.Interface) && v.IsNil():
		return nil
	case e.masks && t == reflect.TypeFor[config.Secret]():
		return config.Secret(v.String()).String()
	case e.masks && isURL(t) && kind != reflect.Pointer:
		text, _ := textOf(encodeScalar(v))
		return config.URL(text).String()
	case isScalar(t):
		return encodeScalar(v)
	case kind == reflect.Interface && v.Elem().CanFloat():
		return floatLiteral(v.Elem())
	case kind == reflect.Pointer, kind == reflect.Interface:
		return e.encode(v.Elem())
	case (kind == reflect.Slice || kind == reflect.Map) && v.IsNil():
		return nil
	case kind == reflect.Slice:
		items := make([]any, v.Len())
		for i := range items {
			items[i] = e.encode(v.Index(i))
		}
		return items
	case kind == reflect.Map:
		return e.encodeMap(v)
	case kind == reflect.Struct:
		return e.encodeStruct(v)
	}
	return fmt.Sprint(v)
}

// floatLiteral always has a point, so that a field of type any reads it back as a float.
func floatLiteral(v reflect.Value) literal {
	text := strconv.FormatFloat(v.Float(), 'f', -1, v.Type().Bits())
	if !strings.Contains(text, ".") {
		text += ".0"
	}
	return literal(text)
}

func (e encoder) encodeMap(v reflect.Value) mapping {
	entries := mapping{}
	for name, value := range v.Seq2() {
		entries = append(entries, entry{name: fmt.Sprint(name), value: e.encode(value)})
	}
	slices.SortFunc(entries, func(a, b entry) int { return cmp.Compare(a.name, b.name) })
	return entries
}

// encodeStruct gives the keys by their dotted names.
func (e encoder) encodeStruct(v reflect.Value) mapping {
	entries := mapping{}
	for _, k := range e.keys.of(v.Type()).list {
		field := k.field(v)
		switch {
		case k.fileFor != nil, !field.IsValid():
		case k.optionalSection && !field.IsNil(): // its keys follow
		default:
			entries = append(entries, entry{name: k.name, value: e.encodeKey(k, field)})
		}
	}
	return entries
}

// secretName matches the last part of a name that suggests a secret.
var secretName = regexp.MustCompile(`(?i)(pass(word|wd|phrase)?|pwd|secret|token|key|credential|auth|authorization|cookie)s?$`)

// maskUndeclared masks what looks like a secret although no type or tag says that it is
// one: text under a name such as "password", and the credentials in an address. It changes
// the tree in place, and returns it.
func maskUndeclared(name string, tree any) any {
	if tree == nil || tree == "" {
		return tree
	}
	if secretName.MatchString(name) && tree != literal("true") && tree != literal("false") {
		return mask
	}
	switch tree := tree.(type) {
	case string:
		if strings.ContainsAny(tree, ":=") {
			return config.URL(tree).String()
		}
	case []any:
		for i := range tree {
			tree[i] = maskUndeclared("", tree[i])
		}
	case mapping:
		for i := range tree {
			tree[i].value = maskUndeclared(tree[i].name, tree[i].value)
		}
	}
	return tree
}
