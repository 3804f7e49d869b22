package config

import (
	"reflect"

	"github.com/keelson/keelson/kernel/internal/live"
)

// Store gives the values in force by key, to code that has no struct for them: a command,
// or a module that looks at another module's key. The kernel provides it. It is safe for
// concurrent use.
type Store live.Store

func (s *Store) values() live.Values { return (*live.Store)(s).Values() }

// Keys returns every key, sorted.
func (s *Store) Keys() []string { return s.values().Keys() }

// IsSet reports whether a source has given the key a value. A default does not count.
func (s *Store) IsSet(key string) bool { return s.values().IsSet(key) }

// Text returns the value of a key that holds one value, unmasked. It is empty if there is
// no such key.
func (s *Store) Text(key string) string { return s.values().Text(key) }

// Decode returns the values in force for the section that was defined with a T.
func Decode[T any](s *Store, section string) (T, error) {
	value, err := s.values().Section(live.SectionID{Name: section, Type: reflect.TypeFor[T]()})
	decoded, _ := value.(T)
	return decoded, err
}
