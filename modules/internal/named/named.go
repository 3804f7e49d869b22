// Package named is how modules that a program can list more than once refer to each copy.
package named

import "strconv"

// Tag is the fx tag of what the copy provides.
func Tag[N ~string](name N) string { return "name:" + strconv.Quote(string(name)) }

// Qualifier is what comes before the copy's options where they are written.
func Qualifier[N ~string](pkg string, name, byDefault N) string {
	if name == byDefault {
		return pkg
	}
	return pkg + ".Named(" + strconv.Quote(string(name)) + ")"
}

// Module is how the copy's module is written in a list of options.
func Module[N ~string](pkg string, name, byDefault N) string {
	if name == byDefault {
		return pkg + ".Module"
	}
	return Qualifier(pkg, name, byDefault) + ".Module()"
}
