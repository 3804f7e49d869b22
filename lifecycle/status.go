package lifecycle

import (
	"errors"
	"fmt"
	"time"

	"github.com/keelson/keelson/probes"
)

// maxListed bounds the children listed in a status, however many there are.
const maxListed = 100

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
	Standby      bool      `json:"standby,omitzero"` // it is Up, and waiting for its turn
	Since        time.Time `json:"since,omitzero"`
	Generation   int       `json:"generation"`
	Restarts     int       `json:"restarts"`
	Panics       int       `json:"panics,omitzero"`
	Abandonments int       `json:"abandonments,omitzero"`
	LastError    string    `json:"lastError,omitzero"`
	Problem      string    `json:"problem,omitzero"`    // what is wrong now, if anything is
	Address      string    `json:"address,omitzero"`    // see Announce
	WaitingFor   string    `json:"waitingFor,omitzero"` // why it is still starting, if it has said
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
	// Matching is how many children a [Controller.Search] found, listed or not.
	Matching int `json:"matching,omitzero"`
	// Listed holds at most 100 children: the troubled, then the rest in attach order.
	Listed []ServiceStatus `json:"listed"`
}

// Status describes the controller and everything under it. It only reads memory.
func (c *Controller) Status() Status { return c.Search(probes.Filter{}) }

// Search is [Controller.Status], but it lists only the children that match the filter,
// by their path, state, problem, last error or address, or that have such a child. It
// looks at every child.
func (c *Controller) Search(filter probes.Filter) Status {
	c.mu.Lock()
	order := c.cycle.order
	if !c.state.running() {
		var err error
		order, err = c.plan()
		if err != nil {
			order = c.members
		}
	}
	status := Status{State: c.state, Since: c.since, Began: c.cycle.began, Services: make([]ServiceStatus, len(order))}
	snapshots := make([]snapshot, len(order))
	for i, m := range order {
		s := m.snapshot()
		s.LaunchedAt, s.StartDuration, s.StopDuration = m.launchedAt, m.startTook, m.stopTook
		for _, need := range m.needs {
			s.After = append(s.After, need.name)
		}
		snapshots[i] = s
	}
	c.mu.Unlock()
	for i, s := range snapshots {
		status.Services[i] = s.complete(s.Name, filter)
	}
	return status
}

// State returns the state of the controller as a whole.
func (c *Controller) State() State {
	c.mu.Lock()
	defer c.mu.Unlock()
	return c.state
}

// ServiceState returns the state of one service, or of the child with a path such as
// "tenants/acme", and whether there is one. Unlike Status, it is cheap enough to call
// for each request.
func (c *Controller) ServiceState(name string) (State, bool) {
	u := c.findPath(name)
	if u == nil {
		return Pending, false
	}
	u.mu.Lock()
	defer u.mu.Unlock()
	return u.state.public(), true
}

// results gives each service as a readiness check.
func (c *Controller) results() []probes.Result {
	c.mu.Lock()
	defer c.mu.Unlock()
	results := make([]probes.Result, len(c.members))
	for i, m := range c.members {
		result := probes.Result{Name: "service:" + m.name, Owner: m.name, About: probes.AboutService, Since: m.since}
		if !m.passesReadiness() {
			result.Status, result.Reason = probes.Down, m.whyNotUp()
			result.Waiting = m.state == statePending || m.state == stateStopped || m.state == stateBlocked
		}
		results[i] = result
	}
	return results
}

// Status describes the children. Its cost does not grow with their number.
func (s *Supervisor) Status() Children { return s.search("", probes.Filter{}) }

func (s *Supervisor) search(path string, filter probes.Filter) Children {
	searching := filter != probes.Filter{}
	s.mu.Lock()
	sum := Children{
		Troubled: s.troubled.Len(), States: map[State]int{}, Listed: []ServiceStatus{},
		Restarts: s.totals.restarts, Panics: s.totals.panics, Abandonments: s.totals.abandonments,
	}
	for state, n := range s.states {
		if n > 0 {
			sum.Total += n
			sum.States[State(state)] = n
		}
	}
	var snapshots []snapshot
	for c := range s.troubledFirst {
		if !searching && len(snapshots) == maxListed {
			break
		}
		// A child with no record has nothing else to match by, so it need not be copied.
		if !searching || c.record != nil || c.supervisors() != nil || filter.Matches(path+"/"+c.name, c.state.public().String()) {
			snapshots = append(snapshots, c.snapshot())
		}
	}
	s.mu.Unlock()

	for _, snapshot := range snapshots {
		childPath := path + "/" + snapshot.Name
		c := snapshot.complete(childPath, filter)
		if searching {
			hasMatchingChild := c.Children != nil && c.Children.Matching > 0
			if !hasMatchingChild && !filter.Matches(childPath, c.State.String(), c.Problem, c.LastError, c.Address) {
				continue
			}
			sum.Matching++
		}
		if len(sum.Listed) < maxListed {
			sum.Listed = append(sum.Listed, c)
		}
	}
	return sum
}

// Child describes one child, and reports whether it is attached.
func (s *Supervisor) Child(name string) (ServiceStatus, bool) {
	s.mu.Lock()
	c, err := s.find(name)
	if err != nil {
		s.mu.Unlock()
		return ServiceStatus{}, false
	}
	snapshot := c.snapshot()
	s.mu.Unlock()
	return snapshot.complete(name, probes.Filter{}), true
}

// snapshot is the part of a status that can be read under the unit's lock. An error's
// text may run user code, and a supervisor has a lock of its own.
type snapshot struct {
	ServiceStatus
	lastErr     error
	supervisors []*Supervisor
}

func (u *unit) snapshot() snapshot {
	s := snapshot{ServiceStatus: ServiceStatus{
		Name: u.name, State: u.state.public(), Standby: u.state == stateStandby,
		Since: u.since, Generation: int(u.number), Phase: u.spec.phase, Problem: u.problem(),
	}}
	r := u.record
	if r != nil {
		s.Restarts, s.Panics, s.Abandonments, s.Address = r.restarts, r.panics, r.abandonments, r.address
		s.lastErr = r.lastErr
		if s.State == Starting && r.waitingIn == u.number {
			s.WaitingFor = r.waitingFor
		}
	}
	s.supervisors = u.supervisors()
	return s
}

// complete must be called without the lock.
func (s snapshot) complete(path string, filter probes.Filter) ServiceStatus {
	if s.lastErr != nil {
		s.LastError = s.lastErr.Error()
	}
	for _, supervisor := range s.supervisors {
		children := supervisor.search(path, filter)
		if s.Children == nil {
			s.Children = &children
		} else {
			s.Children.add(children)
		}
	}
	return s.ServiceStatus
}

func (c *Children) add(more Children) {
	c.Total += more.Total
	c.Troubled += more.Troubled
	c.Restarts += more.Restarts
	c.Panics += more.Panics
	c.Abandonments += more.Abandonments
	c.Matching += more.Matching
	for state, n := range more.States {
		c.States[state] += n
	}
	c.Listed = append(c.Listed, more.Listed...)
}

// problem says what is wrong with the service now, or gives "".
func (u *unit) problem() string {
	switch {
	case u.state.lost(), u.state == stateBlocked:
		return u.whyNotUp()
	case u.retryErr() != nil:
		return fmt.Sprint("restarting after: ", u.retryErr())
	}
	return u.checkProblem()
}

// whyNotUp runs no user code.
func (u *unit) whyNotUp() string {
	switch {
	case u.state == stateBlocked && u.layer.blocker() != "":
		return "waiting for " + u.layer.blocker()
	case u.state == stateAbandoned:
		return "abandoned: it did not stop in time"
	case u.state == stateFailed:
		return fmt.Sprint("gave up: ", errors.Unwrap(u.record.lastErr))
	case u.state.waiting() && u.retryErr() != nil:
		return fmt.Sprint("restarting after: ", u.retryErr())
	case u.state == statePending:
		return "not started"
	}
	return u.state.public().String()
}

// retryErr returns the failure that the service is now restarting after, or nil.
func (u *unit) retryErr() error {
	if u.record != nil && (u.state.waiting() || u.state == stateStarting) {
		return u.record.retryErr
	}
	return nil
}
