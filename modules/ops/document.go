package ops

import (
	"encoding/json"
	"errors"
	"fmt"
	"os"
	"slices"
	"strings"
	"time"

	"github.com/keelson/keelson/lifecycle"
	"github.com/keelson/keelson/probes"
)

// These keep the status document small however large the program grows.
const (
	mostChildren = 100  // see budget
	mostStacks   = 10   // among the events
	longestText  = 2000 // bytes of an error or a reason
	longestStack = 8000
)

// The controller's own checks, which repeat what the tree of services says.
const (
	serviceCheck  = "service:"
	childrenCheck = "children:"
)

func isControllers(check probes.Result) bool {
	return strings.HasPrefix(check.Name, serviceCheck) || strings.HasPrefix(check.Name, childrenCheck)
}

// identity is the "program" member of the status document.
type identity struct {
	Name    string    `json:"name"`
	Version string    `json:"version,omitzero"`
	Host    string    `json:"host,omitzero"`
	PID     int       `json:"pid"`
	Time    time.Time `json:"time"` // when the document was made
}

// event is a [lifecycle.Event] that can be encoded.
type event struct {
	Time       time.Time           `json:"time"`
	Kind       lifecycle.EventKind `json:"kind"`
	Service    string              `json:"service,omitzero"`
	Child      string              `json:"child,omitzero"`
	Generation int                 `json:"generation,omitzero"`
	Duration   time.Duration       `json:"duration,omitzero"`
	Error      string              `json:"error,omitzero"`
	Stack      string              `json:"stack,omitzero"`
}

// path is empty for the program itself.
func (e event) path() string {
	if e.Child == "" {
		return e.Service
	}
	return e.Service + "/" + e.Child
}

// describe encodes the status document: the registry's, bounded, with the
// program's identity and its recent events.
func describe(c *lifecycle.Controller, program string) ([]byte, error) {
	doc := c.Probes().Document()
	for name, member := range doc {
		switch member := member.(type) {
		case lifecycle.Status:
			for i := range member.Services {
				(&budget{mostChildren, mostChildren}).prune(&member.Services[i])
			}
		case probes.Report:
			member.Problems = boundChecks(member.Problems)
			doc[name] = member
		case []probes.Result:
			doc[name] = boundChecks(member)
		default: // a section that does not encode must not cost the operator the rest
			var encoded json.RawMessage
			err := <-lifecycle.Go(func() (err error) { encoded, err = json.Marshal(member); return err })
			if doc[name] = encoded; err != nil {
				doc[name] = map[string]string{"error": err.Error()}
			}
		}
	}
	for _, ours := range []string{"program", "events"} {
		if section, clash := doc[ours]; clash {
			doc["section:"+ours] = section
		}
	}
	host, _ := os.Hostname() // left out if unknown
	doc["program"] = identity{Name: program, Version: readBuild().version, Host: host, PID: os.Getpid(), Time: time.Now()}
	doc["events"] = recent(c.History())
	return json.Marshal(doc)
}

// budget is how many more children may be listed under one service, at any depth.
// The troubled have their own, so that the rest cannot crowd them out.
type budget struct{ troubled, rest int }

func (b *budget) prune(s *lifecycle.ServiceStatus) {
	s.LastError, s.Problem = clip(s.LastError, longestText), clip(s.Problem, longestText)
	if s.Children == nil {
		return
	}
	sortFirst(s.Children.Listed, inTrouble)
	kept := []lifecycle.ServiceStatus{}
	for _, child := range s.Children.Listed {
		left := &b.rest
		if inTrouble(child) {
			left = &b.troubled
		}
		if *left > 0 {
			*left--
			b.prune(&child)
			kept = append(kept, child)
		}
	}
	s.Children.Listed = kept
}

func inTrouble(s lifecycle.ServiceStatus) bool {
	return s.Problem != "" || s.Children != nil && (s.Children.Troubled > 0 || slices.ContainsFunc(s.Children.Listed, inTrouble))
}

// sortFirst moves what matches to the front, and otherwise keeps the order.
func sortFirst[T any](all []T, match func(T) bool) {
	var first, rest []T
	for _, v := range all {
		if match(v) {
			first = append(first, v)
		} else {
			rest = append(rest, v)
		}
	}
	copy(all, append(first, rest...))
}

// boundChecks keeps only the worst checks of supervisors, since every child may be one.
func boundChecks(worstFirst []probes.Result) []probes.Result {
	kept, supervisors := []probes.Result{}, 0
	for _, check := range worstFirst {
		if strings.HasPrefix(check.Name, childrenCheck) {
			if supervisors++; supervisors > mostChildren {
				continue
			}
		}
		check.Reason = clip(check.Reason, longestText)
		kept = append(kept, check)
	}
	return kept
}

// recent returns history newest first. The latest stack of each service goes with it.
func recent(history []lifecycle.Event) []event {
	events := make([]event, 0, len(history))
	stacked := map[string]bool{}
	for _, e := range slices.Backward(history) {
		out := event{Time: e.Time, Kind: e.Kind, Service: e.Service, Child: e.Child, Generation: e.Generation, Duration: e.Duration}
		if e.Err != nil {
			out.Error = clip(fmt.Sprint(e.Err), longestText) // fmt contains a panicking Error method
		}
		if stack := stackOf(e.Err); stack != "" && e.Service != "" && !stacked[out.path()] && len(stacked) < mostStacks {
			out.Stack, stacked[out.path()] = clip(stack, longestStack), true
		}
		events = append(events, out)
	}
	return events
}

func stackOf(err error) string {
	if p, ok := errors.AsType[*lifecycle.PanicError](err); ok {
		return p.Stack
	}
	if a, ok := errors.AsType[*lifecycle.AbandonedError](err); ok {
		return a.Stack()
	}
	return ""
}

func clip(text string, limit int) string {
	if len(text) <= limit {
		return text
	}
	return strings.ToValidUTF8(text[:limit], "") + "…"
}

// document is the status document, decoded. The page and the status command both
// start from it, so that neither can show what the JSON does not.
type document struct {
	Program       identity
	Readiness     probes.Report
	Liveness      probes.Report
	Checks        []probes.Result
	Lifecycle     lifecycle.Status
	Events        []event
	subscriptions *subscriptions
	others        map[string]json.RawMessage // the sections that only their modules understand
}

// subscriptions is the section that the bus adds.
type subscriptions struct {
	Total  int
	Listed []subscription
}

type subscription struct {
	Name, Subject, State, LastError               string
	Handled, Failed, Discarded, DeadLettered, Lag int64
	LastErrorAt                                   time.Time // zero if unknown
}

func decode(body []byte) (*document, error) {
	doc := &document{}
	if err := json.Unmarshal(body, &doc.others); err != nil {
		return nil, err
	}
	// By exact name: decoding the struct would also take a section named "Checks".
	for name, into := range map[string]any{
		"program": &doc.Program, "readiness": &doc.Readiness, "liveness": &doc.Liveness,
		"checks": &doc.Checks, "lifecycle": &doc.Lifecycle, "events": &doc.Events,
	} {
		if err := json.Unmarshal(doc.others[name], into); err != nil {
			return nil, fmt.Errorf("its member %q: %w", name, err)
		}
		delete(doc.others, name)
	}
	// A section of that name and another shape is someone else's.
	if subs := new(subscriptions); json.Unmarshal(doc.others["subscriptions"], subs) == nil && len(subs.Listed) <= subs.Total {
		doc.subscriptions = subs
		delete(doc.others, "subscriptions")
	}
	return doc, nil
}
