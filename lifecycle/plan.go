package lifecycle

import (
	"cmp"
	"fmt"
	"slices"
	"strings"
)

// Validate reports what would keep Start from beginning: a limit that is not
// positive, or an [After] that is unknown, circular or in a later phase.
func (c *Controller) Validate() error {
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.state.running() {
		return nil
	}
	_, err := c.plan()
	return err
}

// plan links the services to what they need, and returns them in start order: by
// phase, then by registration, but each after its needs.
func (c *Controller) plan() ([]*unit, error) {
	if err := c.settings.validate(); err != nil {
		return nil, fmt.Errorf("lifecycle: %w", err)
	}
	if err := c.link(); err != nil {
		return nil, err
	}
	byPhase := slices.Clone(c.units)
	slices.SortStableFunc(byPhase, func(a, b *unit) int { return cmp.Compare(a.spec.phase, b.spec.phase) })

	order := make([]*unit, 0, len(c.units))
	placed := make(map[*unit]bool, len(c.units)) // false while its needs are being placed
	var trail []string
	var place func(u *unit) error
	place = func(u *unit) error {
		if done, seen := placed[u]; done {
			return nil
		} else if seen {
			circle := slices.Concat(trail[slices.Index(trail, u.name):], []string{u.name})
			return u.errorf("", fmt.Errorf("circular order: %s", strings.Join(circle, " is after ")))
		}
		placed[u], trail = false, append(trail, u.name)
		for _, need := range u.node.needs {
			if err := place(need); err != nil {
				return err
			}
		}
		placed[u], trail = true, trail[:len(trail)-1]
		order = append(order, u)
		return nil
	}
	for _, u := range byPhase {
		if err := place(u); err != nil {
			return nil, err
		}
	}
	return order, nil
}

func (c *Controller) link() error {
	for _, u := range c.units {
		u.node.needs, u.node.neededBy = nil, nil
	}
	// A service that is AfterEarlier stands for all before it, so the next one
	// needs only it and those since, and the links stay linear in number.
	var earlier [Ingress + 1][]*unit
	for _, u := range c.units {
		phase := u.spec.phase
		if u.spec.afterEarlier {
			u.node.needs, earlier[phase] = earlier[phase], nil
		}
		earlier[phase] = append(earlier[phase], u)
		for _, name := range u.spec.after {
			switch need := c.byName[name]; {
			case need == nil:
				return u.errorf(fmt.Sprintf("is after %q", name), ErrNotFound)
			case need.spec.phase > phase:
				return u.errorf("", fmt.Errorf("is in phase %v, so it cannot be after %q in phase %v", phase, name, need.spec.phase))
			case !slices.Contains(u.node.needs, need):
				u.node.needs = append(u.node.needs, need)
			}
		}
		for _, need := range u.node.needs {
			need.node.neededBy = append(need.node.neededBy, u)
		}
	}
	return nil
}

// needsAny reports whether u is after a matching service, directly or not.
func (u *unit) needsAny(match func(*unit) bool) bool {
	seen := map[*unit]bool{}
	for queue := slices.Clone(u.node.needs); len(queue) > 0; queue = queue[1:] {
		if need := queue[0]; !seen[need] {
			if match(need) {
				return true
			}
			seen[need], queue = true, append(queue, need.node.needs...)
		}
	}
	return false
}
