package settings

import (
	"reflect"
	"time"
)

// clone returns an addressable copy of v that shares no list, map or pointer with it.
// Fields that are not part of the configuration are copied as Go's assignment would.
func clone(v reflect.Value) reflect.Value {
	out := reflect.New(v.Type()).Elem()
	out.Set(v)
	unshare(out)
	return out
}

func unshare(v reflect.Value) {
	if v.IsZero() || v.Type() == reflect.TypeFor[*time.Location]() { // time.Local is known by its address
		return
	}
	switch v.Kind() {
	case reflect.Pointer:
		v.Set(clone(v.Elem()).Addr())
	case reflect.Interface:
		v.Set(clone(v.Elem()))
	case reflect.Slice:
		v.Set(reflect.AppendSlice(reflect.MakeSlice(v.Type(), 0, v.Len()), v))
		for i := range v.Len() {
			unshare(v.Index(i))
		}
	case reflect.Map:
		own := reflect.MakeMapWithSize(v.Type(), v.Len())
		for name, value := range v.Seq2() {
			own.SetMapIndex(name, clone(value))
		}
		v.Set(own)
	case reflect.Struct:
		for f, field := range v.Fields() {
			if isIncluded(f) {
				unshare(field)
			}
		}
	}
}

// IsCopy reports whether a is what assigning b gives. Unlike ==, it accepts every type: it
// compares functions, maps and slices by their addresses.
func IsCopy(a, b any) bool { return isCopy(reflect.ValueOf(a), reflect.ValueOf(b)) }

func isCopy(a, b reflect.Value) bool {
	if !a.IsValid() || !b.IsValid() || a.Type() != b.Type() {
		return !a.IsValid() && !b.IsValid()
	}
	switch a.Kind() {
	case reflect.Func, reflect.Map:
		return a.Pointer() == b.Pointer()
	case reflect.Slice:
		return a.Pointer() == b.Pointer() && a.Len() == b.Len()
	case reflect.Interface:
		return isCopy(a.Elem(), b.Elem())
	case reflect.Struct:
		for i := range a.NumField() {
			if !isCopy(a.Field(i), b.Field(i)) {
				return false
			}
		}
		return true
	}
	return a.Comparable() && a.Equal(b)
}
