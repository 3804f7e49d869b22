package main

import (
	"runtime"
	"slices"
	"sync"
	"time"
)

// row is one piece of work, done by Keelson and its peers.
type row struct {
	group      int // rows print in order of group, then of registration
	name       string
	contenders []contender // Keelson first
	// Keelson meets the target if it costs at most 1/target of what the contender
	// named against does. A row with no target is only reported.
	against string
	target  float64
	bytes   bool // the cost is in bytes, not nanoseconds
	slow    bool // a round takes many seconds, so there are at most three
	// cells replaces the contenders, for a row that is run once and whose result is not one cost.
	cells func() (own, others string)
}

// The groups whose rows take minutes.
const (
	fleetGroup    = 8
	outboxGroup   = 10
	overloadGroup = 20
	storedGroup   = 21
)

// onlyByName reports whether the row belongs to a group that takes minutes.
func (r row) onlyByName() bool {
	return r.group == fleetGroup || r.group == outboxGroup || r.group == overloadGroup || r.group == storedGroup
}

// contender does a row's work once a round, on a fresh set-up each time.
type contender struct {
	name string
	run  func(*meter)
}

const keelson = "keelson"

var rows []row

// add registers rows. Each file of rows calls it from init.
func add(more ...row) { rows = append(rows, more...) }

// meter takes one sample.
type meter struct {
	cost   float64 // of one operation
	allocs float64 // of one operation, in the whole process
}

// time measures work, which does ops operations.
func (m *meter) time(ops int, work func()) {
	var before, after runtime.MemStats
	runtime.GC()
	runtime.ReadMemStats(&before)
	began := time.Now()
	work()
	took := time.Since(began)
	runtime.ReadMemStats(&after)
	m.cost, m.allocs = float64(took)/float64(ops), float64(after.Mallocs-before.Mallocs)/float64(ops)
}

// loop measures ops calls of op, shared among the callers, after a tenth as many to
// warm up. Each call is given a number that no other is.
func (m *meter) loop(callers, ops int, op func(n int)) {
	each := ops / callers
	spread := func(first, each int) {
		var wg sync.WaitGroup
		for caller := range callers {
			wg.Go(func() {
				for i := range each {
					op(first + caller*each + i)
				}
			})
		}
		wg.Wait()
	}
	spread(ops, each/10+1)
	m.time(each*callers, func() { spread(0, each) })
}

// measure runs the contenders in turn, round after round and starting with another
// each time, so that drift falls on all alike. It returns their medians.
func (r row) measure(rounds int) []result {
	switch {
	case r.slow:
		rounds = min(rounds, 3)
	case r.target >= nearParity && r.target < 1:
		rounds *= 3
	}
	costs, allocs := make([][]float64, len(r.contenders)), make([][]float64, len(r.contenders))
	for round := range rounds {
		for turn := range r.contenders {
			i := (round + turn) % len(r.contenders)
			var m meter
			r.contenders[i].run(&m)
			costs[i], allocs[i] = append(costs[i], m.cost), append(allocs[i], m.allocs)
		}
	}
	medians := make([]result, len(r.contenders))
	for i := range medians {
		ratios := make([]float64, rounds)
		for round := range ratios {
			ratios[round] = costs[i][round] / costs[0][round]
		}
		medians[i] = result{meter{median(costs[i]), median(allocs[i])}, median(ratios)}
	}
	return medians
}

// result is a contender's medians.
type result struct {
	meter
	ratio float64 // of its cost to Keelson's in the same round, which drift affects least
}

// nearParity is the lowest of the targets that are too close to the noise to judge in a few rounds.
const nearParity = 0.9

func median(values []float64) float64 {
	values = slices.Sorted(slices.Values(values))
	return (values[len(values)/2] + values[(len(values)-1)/2]) / 2
}

// check stops the run at an error, since a figure for failed work means nothing.
func check(err error) {
	if err != nil {
		panic(err)
	}
}

func must[T any](v T, err error) T {
	check(err)
	return v
}
