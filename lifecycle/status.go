package lifecycle

import (
	"fmt"
	"slices"
	"time"

	"github.com/keelson/keelson/probes"
)

// mostListed bounds the children listed in a status, however many there are.
const mostListed = 100

// Status is a controller at one moment. It is the "lifecycle" section of the
// probe registry's status document.
type Status struct {
	State    State           `json:"state"`
	Since    time.Time       `json:"since"`
	Began    time.Time       `json:"began,omitzero"` // when Start was last called
	Services []ServiceStatus `json:"services"`       // in start order
}

// ServiceStatus is a service or a child at one moment. Its counts run from its
// registration. Durations encode as nanoseconds.
type ServiceStatus struct {
	Name         string    `json:"name"`
	State        State     `json:"state"`
	Since        time.Time `json:"since,omitzero"`
	Generation   int       `json:"generation"`
	Restarts     int       `json:"restarts"`
	Panics       int       `json:"panics,omitzero"`
	Abandonments int       `json:"abandonments,omitzero"`
	LastError    string    `json:"lastError,omitzero"`
	Problem      string    `json:"problem,omitzero"` // what is wrong now, if anything is
	Address      string    `json:"address,omitzero"` // see Announce
	Children     *Children `json:"children,omitzero"`

	// The rest is set for a controller's own services.
	Phase         Phase         `json:"phase"`
	After         []string      `json:"after,omitzero"`
	LaunchedAt    time.Time     `json:"launchedAt,omitzero"`    // of its first generation since Start
	StartDuration time.Duration `json:"startDuration,omitzero"` // of that generation
	StopDuration  time.Duration `json:"stopDuration,omitzero"`  // of its latest stop
}

// Children sums up a supervisor's children.
type Children struct {
	Total    int           `json:"total"`
	Troubled int           `json:"troubled"` // failed, abandoned, backing off or failing a check
	States   map[State]int `json:"states"`
	// Restarts, Panics and Abandonments include children that have been detached.
	Restarts     int `json:"restarts"`
	Panics       int `json:"panics"`
	Abandonments int `json:"abandonments"`
	// Listed holds at most 100 children: the troubled, then the rest in attach order.
	Listed []ServiceStatus `json:"listed"`
}

// Status describes the controller and everything under it. It only reads memory.
func (c *Controller) Status() Status {
	c.mu.Lock()
	order := c.run.order
	if !c.state.running() {
		if planned, err := c.plan(); err == nil {
			order = planned
		} else {
			order = c.units
		}
	}
	status := Status{State: c.state, Since: c.since, Began: c.run.began}
	drafts := make([]draft, len(order))
	for i, u := range order {
		drafts[i] = u.draft()
	}
	c.mu.Unlock()
	status.Services = finishAll(drafts)
	return status
}

// results gives each service as a readiness check.
func (c *Controller) results() []probes.Result {
	c.mu.Lock()
	defer c.mu.Unlock()
	results := make([]probes.Result, len(c.units))
	for i, u := range c.units {
		results[i] = probes.Result{Name: "service:" + u.name, Owner: u.name, About: probes.AboutService, Since: u.since}
		if !u.state.up() {
			results[i].Status, results[i].Reason = probes.Down, u.trouble()
			results[i].Waiting = u.state == Pending || u.state == Stopped || u.parked
		}
	}
	return results
}

// Status describes the children. Its cost does not grow with their number.
func (s *Supervisor) Status() Children {
	s.mu.Lock()
	sum := Children{
		Troubled: s.troubled.Len(), States: map[State]int{},
		Restarts: s.totals.restarts, Panics: s.totals.panics, Abandonments: s.totals.abandonments,
	}
	for state, n := range s.states {
		if sum.Total += n; n > 0 {
			sum.States[State(state)] = n
		}
	}
	var drafts []draft
	for e := s.troubled.Front(); e != nil && len(drafts) < mostListed; e = e.Next() {
		drafts = append(drafts, troubledUnit(e).draft())
	}
	for u := s.first; u != nil && len(drafts) < mostListed; u = u.child.next {
		if u.child.trouble == nil {
			drafts = append(drafts, u.draft())
		}
	}
	s.mu.Unlock()
	sum.Listed = finishAll(drafts)
	return sum
}

// Child describes one child, and reports whether it is attached.
func (s *Supervisor) Child(name string) (ServiceStatus, bool) {
	s.mu.Lock()
	u := s.children[name]
	if u == nil || u.final.Load() {
		s.mu.Unlock()
		return ServiceStatus{}, false
	}
	d := u.draft()
	s.mu.Unlock()
	return d.finish(), true
}

// draft is a status less what cannot be read under the unit's lock.
type draft struct {
	ServiceStatus
	lastErr     error
	supervisors []*Supervisor
}

func (u *unit) draft() draft {
	d := draft{ServiceStatus: ServiceStatus{
		Name: u.name, State: u.state, Since: u.since, Generation: int(u.number), Phase: u.spec.phase, Problem: u.problem(),
	}}
	if p := u.past; p != nil {
		d.Restarts, d.Panics, d.Abandonments, d.Address = p.restarts, p.panics, p.abandonments, p.address
		d.lastErr, d.supervisors = p.lastErr, slices.Clone(p.supervisors)
	}
	if s, ok := u.svc.(*Supervisor); ok {
		d.supervisors = []*Supervisor{s}
	}
	if n := u.node; n != nil {
		d.LaunchedAt, d.StartDuration, d.StopDuration = n.launchedAt, n.startTook, n.stopTook
		for _, need := range n.needs {
			d.After = append(d.After, need.name)
		}
	}
	return d
}

// problem says what is wrong with the service now, or gives "".
func (u *unit) problem() string {
	switch {
	case u.state.lost(), u.parked, u.state == Waiting && u.backingOff():
		return u.trouble()
	case u.state == Starting && u.backingOff():
		return fmt.Sprint("restarting after: ", u.past.lastErr)
	}
	return u.checkProblem()
}

func (d draft) finish() ServiceStatus {
	if d.lastErr != nil {
		d.LastError = fmt.Sprint(d.lastErr)
	}
	for _, s := range d.supervisors {
		more := s.Status()
		if d.Children == nil {
			d.Children = &more
			continue
		}
		d.Children.add(more)
	}
	return d.ServiceStatus
}

func finishAll(drafts []draft) []ServiceStatus {
	all := make([]ServiceStatus, len(drafts))
	for i, d := range drafts {
		all[i] = d.finish()
	}
	return all
}

func (c *Children) add(more Children) {
	c.Total += more.Total
	c.Troubled += more.Troubled
	c.Restarts += more.Restarts
	c.Panics += more.Panics
	c.Abandonments += more.Abandonments
	for state, n := range more.States {
		c.States[state] += n
	}
	c.Listed = append(c.Listed, more.Listed...)
}
