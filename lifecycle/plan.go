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
			hint := ""
			if i := slices.IndexFunc(circle, func(name string) bool { return c.byName[name].spec.afterEarlier }); i >= 0 {
				hint = fmt.Sprintf(" (%s is after everything registered before it, so list %s sooner)", circle[i], circle[1])
			}
			return u.errorf("", fmt.Errorf("circular order: %s%s", strings.Join(circle, " is after "), hint))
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
	for _, u := range c.units {
		for _, name := range u.spec.after {
			switch need := c.byName[name]; {
			case need == nil:
				return u.errorf(fmt.Sprintf("is after %q", name), ErrNotFound)
			case need.spec.phase > u.spec.phase:
				return u.errorf("", fmt.Errorf("is in phase %v, so it cannot be after %q in phase %v", u.spec.phase, name, need.spec.phase))
			default:
				u.need(need)
			}
		}
		u.node.stated = len(u.node.needs)
	}
	// A service that is AfterEarlier stands for all before it, so the next one needs
	// only it and those since, and the links stay linear in number.
	var earlier [Ingress + 1][]*unit
	for _, u := range c.units {
		list := &earlier[u.spec.phase]
		if u.spec.afterEarlier {
			*list = u.needAll(*list)
		}
		*list = append(*list, u)
	}
	return nil
}

func (u *unit) need(other *unit) {
	if len(u.spec.after) == 0 || !slices.Contains(u.node.needs, other) {
		u.node.needs, other.node.neededBy = append(u.node.needs, other), append(other.node.neededBy, u)
	}
}

// needAll puts u after the earlier services, but for those that are stated to be after
// it, which it returns.
func (u *unit) needAll(earlier []*unit) (later []*unit) {
	for _, other := range earlier {
		if len(u.node.neededBy) > 0 && other.findNeed(true, func(need *unit) bool { return need == u }) != nil {
			later = append(later, other)
			u.needAll(other.node.needs[other.node.stated:])
		} else {
			u.need(other)
		}
	}
	return later
}

// findNeed returns a matching service that u is after, directly or not, or nil.
func (u *unit) findNeed(onlyStated bool, match func(*unit) bool) *unit {
	seen := map[*unit]bool{}
	for queue := []*unit{u}; len(queue) > 0; queue = queue[1:] {
		needs := queue[0].node.needs
		if onlyStated {
			needs = needs[:queue[0].node.stated]
		}
		for _, need := range needs {
			if match(need) {
				return need
			}
			if !seen[need] {
				seen[need], queue = true, append(queue, need)
			}
		}
	}
	return nil
}
