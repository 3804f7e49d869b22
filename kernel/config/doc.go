// Package config holds the types that a program uses to declare and read its configuration.
// kernel.Config derives keys, flags, variables and help from a struct, and provides the
// struct both as a plain value and as a [Live] that follows reloads.
//
// Each exported field is a key, named in kebab case (DrainDelay is drain-delay).
// A nested struct adds a level, and an embedded one does not. Tags adjust that:
//
//	koanf:"name"    the key's name; "-" leaves the field out
//	help:"text"     its line in --help
//	oneof:"a b c"   the values that it accepts
//	secret:"true"   treat it as a Secret, whatever its type
//	live:"false"    a new value waits for a restart of the program
//
// A field may be a string, bool, number, time.Duration, os.FileMode, *url.URL,
// *time.Location, encoding.TextUnmarshaler or any, or a pointer, slice, string-keyed map or
// struct of those. Every method Validate() error in the struct, at any depth, must pass.
package config
