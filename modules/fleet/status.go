package fleet

import (
	"fmt"
	"slices"

	"github.com/keelson/keelson/modules/fleet/lease"
	"github.com/keelson/keelson/probes"
)

// keySetState is a key set at one moment.
type keySetState struct {
	name                     string
	following                bool
	problem                  error // why the copy may be out of date
	keys                     int
	spread                   bool
	keysHere                 int
	shardsHere, shardsNobody int
}

func (k *Keys) state() keySetState {
	var sizes [shardCount]int
	k.mu.Lock()
	state := keySetState{name: k.name, following: k.following.Load(), problem: k.store.Err(), keys: k.count, spread: k.spread}
	for i := range sizes {
		sizes[i] = len(k.shards[i].keys)
	}
	k.mu.Unlock()

	for i := 0; state.spread && i < shardCount; i++ {
		holder, _, held := k.fleet.leases.Holder(shardLease(k.name, i))
		switch {
		case !held:
			state.shardsNobody++
		case holder.Self:
			state.shardsHere++
			state.keysHere += sizes[i]
		}
	}
	return state
}

func (f *Fleet) parts() (singletons []string, keySets []*Keys) {
	f.mu.Lock()
	defer f.mu.Unlock()
	return slices.Clone(f.singletons), slices.Clone(f.keySets)
}

// rows is the status table "fleet".
func (f *Fleet) rows(yield func(probes.Row) bool) {
	replicas := f.leases.Replicas()
	rows := []probes.Row{f.fleetRow(len(replicas))}
	singletons, keySets := f.parts()
	for _, name := range singletons {
		rows = append(rows, f.singletonRow(name))
	}
	for _, k := range keySets {
		rows = append(rows, keySetRow(k.state()))
	}
	for _, r := range replicas {
		rows = append(rows, probes.Row{Name: r.ID, State: "live", Cells: cells("replica", where(r), "")})
	}
	for _, row := range rows {
		if !yield(row) {
			return
		}
	}
}

func (f *Fleet) fleetRow(replicas int) probes.Row {
	row := probes.Row{Name: f.name, State: "joined", Cells: cells("fleet", "", fmt.Sprint("replicas: ", replicas))}
	if replicas <= 1 && f.brokerIsPrivate() {
		row.Cells = cells("fleet", "", "the fleet is this process: its broker is embedded, and in no cluster")
	}
	if replicas == 0 { // a replica that has joined counts itself
		row.State, row.Severity = "not joined", probes.SeverityIdle
	}
	if err := f.leases.Err(); err != nil {
		row.State, row.Severity, row.Problem = "cut off", probes.SeverityWarn, err.Error()
	}
	return row
}

func (f *Fleet) brokerIsPrivate() bool {
	conn := f.nats.State().Conn
	return conn != nil && conn.NATS.Opts.InProcessServer != nil && conn.NATS.ConnectedClusterName() == "" && conn.JetStream.Options().Domain == ""
}

func (f *Fleet) singletonRow(name string) probes.Row {
	holder, token, held := f.leases.Holder(singletonLease(name))
	if !held {
		return probes.Row{Name: name, State: "no leader", Severity: probes.SeverityWarn, Cells: cells("singleton", "", "")}
	}
	row := probes.Row{Name: name, State: "standby", Cells: cells("singleton", where(holder), fmt.Sprint("token ", token))}
	if holder.Self {
		row.State = "leading"
	}
	return row
}

func keySetRow(s keySetState) probes.Row {
	row := probes.Row{Name: s.name, State: "followed", Cells: cells("key set", "", fmt.Sprint("keys: ", s.keys))}
	if s.spread {
		here := fmt.Sprintf("here: %d keys, in %d of %d shards", s.keysHere, s.shardsHere, shardCount)
		row.State, row.Cells = "spread", cells("key set", here, fmt.Sprint("keys: ", s.keys))
	}
	if s.shardsNobody > 0 {
		row.Severity, row.Problem = probes.SeverityWarn, fmt.Sprintf("%d of %d shards have no owner", s.shardsNobody, shardCount)
	}
	switch {
	case s.problem != nil:
		row.State, row.Severity, row.Problem = "cut off", probes.SeverityWarn, s.problem.Error()
	case !s.following:
		row.State, row.Severity, row.Problem = "not followed", probes.SeverityIdle, ""
	}
	return row
}

func cells(kind, where, detail string) []probes.Cell {
	return []probes.Cell{probes.Text(kind), probes.Text(where), probes.Text(detail)}
}

func where(r lease.Replica) string {
	if r.Self {
		return "this replica"
	}
	return fmt.Sprintf("%s, pid %d", r.Host, r.PID)
}
