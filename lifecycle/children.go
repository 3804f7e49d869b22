package lifecycle

// This file keeps a supervisor's lists of its children.

func (s *Supervisor) insert(c *child) {
	s.children[c.name] = c
	s.states[c.state.public()]++
	c.prev = s.last
	if s.last == nil {
		s.first = c
	} else {
		s.last.next = c
	}
	s.last = c
}

func (s *Supervisor) remove(c *child) {
	s.states[c.state.public()]--
	s.setTroubled(c, false)
	if c.prev == nil {
		s.first = c.next
	} else {
		c.prev.next = c.next
	}
	if c.next == nil {
		s.last = c.prev
	} else {
		c.next.prev = c.prev
	}
	c.prev, c.next = nil, nil

	switch {
	case c.extras != nil && c.extras.successor != nil:
		successor := c.extras.successor
		successor.extras.predecessor = nil
		successor.startIfFree()
	case c.extras != nil && c.extras.predecessor != nil:
		// c never started, so the name is still that of its predecessor.
		predecessor := c.extras.predecessor
		predecessor.extras.successor = nil
		s.children[c.name] = predecessor
	default:
		delete(s.children, c.name)
	}
}

func (s *Supervisor) runningChildren() int {
	return s.states[Starting] + s.states[Up] + s.states[Stopping]
}

// troubledFirst yields the children that have a problem, and then the rest.
func (s *Supervisor) troubledFirst(yield func(*child) bool) {
	for e := s.troubled.Front(); e != nil; e = e.Next() {
		c, _ := e.Value.(*child)
		if !yield(c) {
			return
		}
	}
	for c := s.first; c != nil; c = c.next {
		if c.trouble == nil && !yield(c) {
			return
		}
	}
}

func (s *Supervisor) setTroubled(c *child, troubled bool) {
	wasTroubled := c.trouble != nil
	if troubled && !wasTroubled {
		c.trouble = s.troubled.PushBack(c)
	}
	if !troubled && wasTroubled {
		s.troubled.Remove(c.trouble)
		c.trouble = nil
	}
	if troubled || wasTroubled {
		s.updateGate()
	}
}

// updateGate names the troubled children in the supervisor's check.
func (s *Supervisor) updateGate() {
	if s.gate == nil {
		return
	}
	var reasons []string
	for c := range s.troubledFirst {
		if c.trouble == nil || len(reasons) == maxNamed {
			break
		}
		reasons = append(reasons, c.name+": "+c.problem())
	}
	if len(reasons) == 0 {
		s.gate.Open()
	} else {
		s.gate.Degrade(listNames(reasons, s.troubled.Len(), "; "))
	}
}
