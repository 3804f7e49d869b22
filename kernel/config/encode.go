package config

import (
	"encoding"
	"fmt"
	"io/fs"
	"reflect"
	"strconv"
	"time"
)

// encode turns a value into the tree that decodes to it, or with masked into one
// that is safe to show.
func encode(v reflect.Value, masked bool) any {
	if !v.IsValid() {
		return nil
	}
	switch kind := v.Kind(); {
	case kind == reflect.Pointer, kind == reflect.Interface:
		return encode(v.Elem(), masked)
	case !isComposite(v.Type()):
		return encodeText(v, masked)
	case kind == reflect.Slice:
		if v.IsNil() {
			return nil
		}
		items := make([]any, v.Len())
		for i := range items {
			items[i] = encode(v.Index(i), masked)
		}
		return items
	case kind == reflect.Map && v.IsNil():
		return nil
	}
	entries := map[string]any{}
	if v.Kind() == reflect.Map {
		for name, value := range v.Seq2() {
			entries[fmt.Sprint(name)] = encode(value, masked)
		}
		return entries
	}
	for _, f := range leaves(v.Type(), "", nil) {
		entries[f.name] = f.encode(v.FieldByIndex(f.index), masked)
	}
	return entries
}

func (f field) encode(v reflect.Value, masked bool) any {
	if masked && f.secret && !v.IsZero() {
		return mask
	}
	return encode(v, masked)
}

func encodeText(v reflect.Value, masked bool) string {
	addressable := reflect.New(v.Type())
	addressable.Elem().Set(v)
	switch value := addressable.Interface().(type) {
	case *Secret, *URL:
		if !masked {
			return v.String()
		}
		return fmt.Sprint(value)
	case *fs.FileMode:
		return fmt.Sprintf("%#o", uint32(*value))
	case *time.Duration:
		return value.String()
	case encoding.TextMarshaler:
		if text, err := value.MarshalText(); err == nil && isText(v.Type()) {
			return string(text)
		}
	}
	switch { // a String method is no use here unless UnmarshalText reads it back
	case isText(v.Type()):
	case v.CanInt():
		return strconv.FormatInt(v.Int(), 10)
	case v.CanUint():
		return strconv.FormatUint(v.Uint(), 10)
	case v.Kind() == reflect.String:
		return v.String()
	}
	return fmt.Sprint(v.Interface())
}
