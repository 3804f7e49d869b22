package status

import (
	"encoding/json"
	"fmt"
	"os"
	"slices"
	"time"

	"github.com/keelson/keelson/lifecycle"
	"github.com/keelson/keelson/probes"
)

// These keep the status document small however large the program grows.
const (
	maxChildren = 100  // see budget
	maxStacks   = 10   // among the events
	maxText     = 2000 // bytes of an error or a reason
	maxStack    = 8000
)

// Program names the binary that reports.
type Program struct {
	Name    string `json:"name"`
	Version string `json:"version,omitzero"`
}

// identity is the "program" member of the status document.
type identity struct {
	Program
	Host string    `json:"host,omitzero"`
	PID  int       `json:"pid"`
	Time time.Time `json:"time"` // when the document was made
}

// encode returns the status document: the registry's, cut to a bounded size, with the
// program's identity, its recent events and the rows of its tables that match filter.
func encode(c *lifecycle.Controller, program Program, controls []probes.Control, filter probes.Filter) ([]byte, error) {
	doc := c.Probes().Document()
	for name, member := range doc {
		switch member := member.(type) {
		case lifecycle.Status:
			if filter != (probes.Filter{}) {
				member = c.Search(filter)
				doc[name] = member
			}
			for i := range member.Services {
				(&budget{maxChildren, maxChildren}).prune(&member.Services[i])
			}
		case probes.Report:
			member.Problems = boundChecks(member.Problems)
			doc[name] = member
		case []probes.Result:
			doc[name] = boundChecks(member)
		default: // a section that does not encode must not cost the operator the rest
			var encoded json.RawMessage
			err := <-lifecycle.Go(func() (err error) { encoded, err = json.Marshal(member); return err })
			doc[name] = encoded
			if err != nil {
				doc[name] = map[string]string{"error": err.Error()}
			}
		}
	}
	for _, ours := range []string{"program", "events", "checkChanges", "tables", "controls"} {
		if section, clash := doc[ours]; clash {
			doc["section:"+ours] = section
		}
	}
	doc["tables"] = boundTables(c.Probes().Tables(filter))
	host, _ := os.Hostname() // left out if unknown
	doc["program"] = identity{Program: program, Host: host, PID: os.Getpid(), Time: time.Now()}
	changes := boundChecks(c.Probes().History())
	slices.Reverse(changes)
	doc["checkChanges"] = changes
	doc["controls"] = controls
	doc["events"] = newestFirst(c.History())
	return json.Marshal(doc)
}

// budget is how many more children may be listed under one service, at any depth.
// The troubled have their own, so that the rest cannot crowd them out.
type budget struct{ troubled, rest int }

func (b *budget) prune(s *lifecycle.ServiceStatus) {
	s.LastError, s.Problem = clip(s.LastError, maxText), clip(s.Problem, maxText)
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
		if check.About == probes.AboutChildren {
			supervisors++
			if supervisors > maxChildren {
				continue
			}
		}
		check.Reason = clip(check.Reason, maxText)
		kept = append(kept, check)
	}
	return kept
}

func boundTables(tables []probes.Table) []probes.Table {
	for _, table := range tables {
		for i := range table.Rows {
			row := &table.Rows[i]
			row.Problem = clip(row.Problem, maxText)
			for j := range row.Cells {
				row.Cells[j].Text = clip(row.Cells[j].Text, maxText)
			}
		}
		for i := range table.Findings {
			finding := &table.Findings[i]
			finding.Why, finding.Stack = clip(finding.Why, maxText), clip(finding.Stack, maxStack)
		}
	}
	return tables
}

// document is the status document, decoded.
type document struct {
	Program      identity
	Readiness    probes.Report
	Liveness     probes.Report
	Checks       []probes.Result
	Lifecycle    lifecycle.Status
	Events       []event
	CheckChanges []probes.Result
	Tables       []probes.Table
	Controls     []probes.Control
	others       map[string]json.RawMessage // the sections that only their modules understand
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
		"checkChanges": &doc.CheckChanges, "tables": &doc.Tables, "controls": &doc.Controls,
	} {
		member, present := doc.others[name]
		if !present && slices.Contains([]string{"checkChanges", "tables", "controls"}, name) {
			continue // the command may be newer than the instance that it asks
		}
		if err := json.Unmarshal(member, into); err != nil {
			return nil, fmt.Errorf("its member %q: %w", name, err)
		}
		delete(doc.others, name)
	}
	for _, table := range doc.Tables {
		delete(doc.others, table.Name) // the table stands for the section of its name
	}
	return doc, nil
}
