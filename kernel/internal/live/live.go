// Package live holds the configuration that is in force. It is what package config's Store
// and Live are made of, kept apart so that only the kernel can change them.
package live

import (
	"maps"
	"reflect"
	"sync"
	"sync/atomic"

	"github.com/keelson/keelson/lifecycle"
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
	readers  map[lifecycle.Ref]*reader
	pruneAt  int // how many readers there must be before those that are gone are dropped
}

// Section holds the struct of one section.
type Section struct {
	store *Store // nil if the section is fixed
	// Each version of the struct has an address of its own, which identifies it.
	current atomic.Pointer[any]
	// frozenFor holds the conditions, on a new struct, under which the section stays as it is.
	// The store's lock guards it.
	frozenFor []func(next any) bool
}

// Fixed returns a section that always holds value.
func Fixed(value any) *Section {
	section := &Section{}
	section.current.Store(&value)
	return section
}

// Values returns the values in force.
func (s *Store) Values() Values {
	s.mu.Lock()
	defer s.mu.Unlock()
	return s.values
}

// Init gives the store its first values.
func (s *Store) Init(values Values) {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.values, s.sections, s.readers = values, map[SectionID]*Section{}, map[lifecycle.Ref]*reader{}
}

// Follow returns a section that is defined, and keeps it in step with the values in force.
func (s *Store) Follow(id SectionID) *Section {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.sections[id] == nil {
		value, _ := s.values.Section(id)
		s.sections[id] = &Section{store: s}
		s.sections[id].current.Store(&value)
	}
	return s.sections[id]
}

// Version is a set of values, with the struct of each section that is followed.
type Version struct {
	values  Values
	structs map[*Section]*any
}

// Version returns what is in force.
func (s *Store) Version() Version {
	s.mu.Lock()
	defer s.mu.Unlock()
	version := Version{values: s.values, structs: map[*Section]*any{}}
	for _, section := range s.sections {
		version.structs[section] = section.current.Load()
	}
	return version
}

// Next returns a version with other values, which differ from base only in the given
// sections. Those must be followed.
func (s *Store) Next(base Version, values Values, changed []SectionID) Version {
	s.mu.Lock()
	defer s.mu.Unlock()
	next := Version{values: values, structs: maps.Clone(base.structs)}
	for _, id := range changed {
		value, _ := values.Section(id)
		next.structs[s.sections[id]] = &value
	}
	return next
}

// Unsettle marks a reload as under way, until settle is called.
func (s *Store) Unsettle() (settle func()) {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.settled = make(chan struct{})
	return func() {
		s.mu.Lock()
		defer s.mu.Unlock()
		close(s.settled)
		s.settled = nil
	}
}

func (s *Section) settled() <-chan struct{} {
	if s.store != nil {
		s.store.mu.Lock()
		defer s.store.mu.Unlock()
		if s.store.settled != nil {
			return s.store.settled
		}
	}
	closed := make(chan struct{})
	close(closed)
	return closed
}
