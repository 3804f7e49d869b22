package live

import (
	"context"
	"errors"
	"maps"
	"slices"

	"github.com/keelson/keelson/lifecycle"
)

// reader is what a service has read with Get, in the latest generation that called it. It is
// kept while the service waits to be restarted, since new values may be what it needs.
type reader struct {
	generation int
	reads      []read
}

// read is one call of Get.
type read struct {
	section *Section
	view    view
	seen    *any
}

// view is a View of any type.
type view interface {
	// differs reports whether two versions of the section look different through the view.
	differs(a, b *any) bool
}

// read returns the struct in force, and records that the service of ctx has seen it. Both
// happen under one lock, so that Put finds every service that has the struct it replaces.
func (s *Section) read(ctx context.Context, through view) *any {
	service, inService := lifecycle.Self(ctx)
	if s.store == nil || !inService || lifecycle.Ended(ctx) {
		return s.current.Load()
	}
	generation := service.Generation()
	s.store.mu.Lock()
	defer s.store.mu.Unlock()
	r := s.store.readers[service]
	if r == nil || r.generation != generation {
		s.store.prune()
		r = &reader{generation: generation}
		s.store.readers[service] = r
	}
	current := s.current.Load()
	// The first read counts, because the generation may still be using what that gave it.
	if !slices.ContainsFunc(r.reads, func(earlier read) bool { return earlier.view == through }) {
		r.reads = append(r.reads, read{section: s, view: through, seen: current})
	}
	return current
}

// prune drops the children that have been detached, each time that the readers have doubled.
func (s *Store) prune() {
	if len(s.readers) >= s.pruneAt {
		maps.DeleteFunc(s.readers, func(service lifecycle.Ref, _ *reader) bool { return service.Gone() })
		s.pruneAt = 2*len(s.readers) + 1
	}
}

// CanChange reports whether a section can take its struct in next: it is followed and not
// frozen, and every service that has read it can be restarted.
func (s *Store) CanChange(id SectionID, next Values) bool {
	frozenFor, restartable := s.restrictionsOf(id)
	if !restartable {
		return false
	}
	value, _ := next.Section(id)
	// The conditions are the program's code. One that panics counts as holding.
	err := <-lifecycle.Go(func() error {
		if slices.ContainsFunc(frozenFor, func(holds func(any) bool) bool { return holds(value) }) {
			return errFrozen
		}
		return nil
	})
	return err == nil
}

var errFrozen = errors.New("frozen")

func (s *Store) restrictionsOf(id SectionID) (frozenFor []func(any) bool, restartable bool) {
	s.mu.Lock()
	defer s.mu.Unlock()
	section := s.sections[id]
	if section == nil {
		return nil, false
	}
	for service, r := range s.readers {
		if !service.Restartable() && !service.Gone() && slices.ContainsFunc(r.reads, func(r read) bool { return r.section == section }) {
			return nil, false
		}
	}
	return section.frozenFor, true
}

// Put puts a version in force, and returns the services that have read something which that
// changes.
func (s *Store) Put(version Version) []lifecycle.Ref {
	var outdated []lifecycle.Ref
	for service, reads := range s.replace(version) {
		differs := func(r read) bool { return r.view.differs(r.seen, version.structs[r.section]) }
		// A derived view runs the program's code. If that panics here, it will also do so in
		// the service's next generation, which reports it.
		err := <-lifecycle.Go(func() error {
			if slices.ContainsFunc(reads, differs) {
				return errOutdated
			}
			return nil
		})
		if err != nil && !service.Gone() {
			outdated = append(outdated, service)
		}
	}
	return outdated
}

var errOutdated = errors.New("outdated")

// replace puts a version in force, and returns the reads of the structs that it replaces.
func (s *Store) replace(version Version) map[lifecycle.Ref][]read {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.values = version.values
	replaced := map[*Section]bool{}
	for section, next := range version.structs {
		replaced[section] = section.current.Swap(next) != next
	}
	affected := map[lifecycle.Ref][]read{}
	for service, r := range s.readers {
		for _, read := range r.reads {
			if replaced[read.section] {
				affected[service] = append(affected[service], read)
			}
		}
	}
	return affected
}
