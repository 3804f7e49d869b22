package lifecycle

import (
	"cmp"
	"fmt"
	"slices"
	"strings"
)

// Validate reports what would keep Start from beginning: a negative limit,
// or an [After] that is unknown, circular or in a later phase.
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
func (c *Controller) plan() ([]*member, error) {
	if err := c.settings.validate(); err != nil {
		return nil, fmt.Errorf("lifecycle: %w", err)
	}
	if err := c.linkNeeds(); err != nil {
		return nil, err
	}
	byPhase := slices.Clone(c.members)
	slices.SortStableFunc(byPhase, func(a, b *member) int { return cmp.Compare(a.spec.phase, b.spec.phase) })

	order := make([]*member, 0, len(c.members))
	placed := make(map[*member]bool, len(c.members)) // false while its needs are being placed
	var path []string
	var place func(m *member) error
	place = func(m *member) error {
		done, seen := placed[m]
		if done {
			return nil
		}
		if seen {
			return m.errorf("", c.circularOrder(slices.Concat(path[slices.Index(path, m.name):], []string{m.name})))
		}
		placed[m], path = false, append(path, m.name)
		for _, need := range m.needs {
			if err := place(need); err != nil {
				return err
			}
		}
		placed[m], path = true, path[:len(path)-1]
		order = append(order, m)
		return nil
	}
	for _, m := range byPhase {
		if err := place(m); err != nil {
			return nil, err
		}
	}
	return order, nil
}

func (c *Controller) circularOrder(circle []string) error {
	hint := ""
	i := slices.IndexFunc(circle, func(name string) bool { return c.byName[name].spec.afterEarlier })
	if i >= 0 {
		hint = fmt.Sprintf(" (%s is after everything registered before it, so list %s sooner)", circle[i], circle[1])
	}
	return fmt.Errorf("circular order: %s%s", strings.Join(circle, " is after "), hint)
}

// linkNeeds turns [After] and [AfterEarlier] into needs and neededBy.
func (c *Controller) linkNeeds() error {
	for _, m := range c.members {
		m.needs, m.neededBy = nil, nil
	}
	for _, m := range c.members {
		for _, name := range m.spec.after {
			need := c.byName[name]
			if need == nil {
				return m.errorf(fmt.Sprintf("is after %q", name), ErrNotFound)
			}
			if need.spec.phase > m.spec.phase {
				return m.errorf("", fmt.Errorf("is in phase %v, so it cannot be after %q in phase %v", m.spec.phase, name, need.spec.phase))
			}
			m.addNeed(need)
		}
		m.named = len(m.needs)
	}
	// To be after a service that is AfterEarlier is to be after all before it. The next
	// such service therefore needs only that one and those since, which keeps the number
	// of needs linear.
	var earlier [Ingress + 1][]*member
	for _, m := range c.members {
		list := &earlier[m.spec.phase]
		if m.spec.afterEarlier {
			*list = m.addNeeds(*list)
		}
		*list = append(*list, m)
	}
	return nil
}

func (m *member) addNeed(need *member) {
	// Only a name given to After can be there already.
	if len(m.spec.after) > 0 && slices.Contains(m.needs, need) {
		return
	}
	m.needs = append(m.needs, need)
	need.neededBy = append(need.neededBy, m)
}

// addNeeds puts m after the earlier services, except for those that are [After] m,
// which it returns.
func (m *member) addNeeds(earlier []*member) (afterM []*member) {
	for _, other := range earlier {
		if len(m.neededBy) > 0 && slices.Contains(other.reach(namedNeeds), m) {
			afterM = append(afterM, other)
			m.addNeeds(other.needs[other.named:])
		} else {
			m.addNeed(other)
		}
	}
	return afterM
}

func allNeeds(m *member) []*member   { return m.needs }
func namedNeeds(m *member) []*member { return m.needs[:m.named] }

// reach returns the needs of m, their needs and so on, nearest first.
func (m *member) reach(needsOf func(*member) []*member) []*member {
	seen := map[*member]bool{}
	found := []*member{m}
	for i := 0; i < len(found); i++ {
		for _, need := range needsOf(found[i]) {
			if !seen[need] {
				seen[need] = true
				found = append(found, need)
			}
		}
	}
	return found[1:]
}
