package lifecycle

// A path names a service or a child: the names from the controller's service down,
// joined by "/". A name may itself hold a slash, and the whole name then wins.

// findPath returns the service or child with the given path, or nil. It takes the locks
// that it needs.
func (c *Controller) findPath(path string) *unit {
	return c.group.findPath(path, func(name string) *unit {
		m := c.byName[name]
		if m == nil {
			return nil
		}
		return &m.unit
	})
}

func (s *Supervisor) findPath(path string) *unit {
	return s.group.findPath(path, func(name string) *unit {
		c, err := s.find(name)
		if err != nil {
			return nil
		}
		return &c.unit
	})
}

// findPath calls byName with the group's lock held.
func (gr *group) findPath(path string, byName func(string) *unit) *unit {
	gr.mu.Lock()
	u := byName(path)
	gr.mu.Unlock()
	if u != nil {
		return u
	}
	for i := range len(path) {
		if path[i] != '/' {
			continue
		}
		var supervisors []*Supervisor
		gr.mu.Lock()
		host := byName(path[:i])
		if host != nil {
			supervisors = host.supervisors()
		}
		gr.mu.Unlock()
		for _, s := range supervisors {
			u := s.findPath(path[i+1:])
			if u != nil {
				return u
			}
		}
	}
	return nil
}
