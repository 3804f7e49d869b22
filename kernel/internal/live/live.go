// Package live holds the configuration that is in force. It is what package config's Store
// and Live are made of, kept apart so that only the kernel can change them.
package live

import (
	"reflect"
	"sync"
	"sync/atomic"
)

// Values is the configuration at one moment.
type Values interface {
	Keys() []string
	IsSet(key string) bool
	Text(key string) string
	Section(id SectionID) (any, error)
}

// SectionID identifies the struct of a section. Several structs may share a name.
type SectionID struct {
	Name string
	Type reflect.Type
}

// Store holds the values in force.
type Store struct {
	mu       sync.Mutex // guards the rest
	values   Values
	sections map[SectionID]*Section // those that are followed
	settled  chan struct{}          // nil unless a reload is under way
}

// Section holds the struct of one section.
type Section struct {
	store *Store
	// Each version of the struct has an address of its own, which identifies it.
	version atomic.Pointer[any]
}

// Fixed returns a section that always holds value.
func Fixed(value any) *Section {
	section := &Section{store: &Store{}}
	section.version.Store(&value)
	return section
}

// Values returns the values in force.
func (s *Store) Values() Values {
	s.mu.Lock()
	defer s.mu.Unlock()
	return s.values
}

// Replace puts other values in force.
func (s *Store) Replace(values Values) {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.values = values
}

// Follow returns a section that is defined, and keeps it in step with the values in force.
func (s *Store) Follow(id SectionID) *Section {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.sections == nil {
		s.sections = map[SectionID]*Section{}
	}
	value, _ := s.values.Section(id)
	s.sections[id] = &Section{store: s}
	s.sections[id].version.Store(&value)
	return s.sections[id]
}

func (s *Store) settledChannel() <-chan struct{} {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.settled != nil {
		return s.settled
	}
	closed := make(chan struct{})
	close(closed)
	return closed
}
