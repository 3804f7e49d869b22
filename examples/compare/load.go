package main

import (
	"context"
	"fmt"
	"slices"
	"sync"
	"sync/atomic"
	"time"
)

const (
	callDeadline = 2 * time.Second
	// A run is a second at half the capacity, and then the load that is to be measured.
	warmUp, loadTime = time.Second, 5 * time.Second
	// settled is when the measurement begins, late enough for the first deadlines to have passed.
	settled = 3 * time.Second
	// maxOutstanding bounds the load generator. A call that would pass it is not sent.
	maxOutstanding = 30_000
)

// caller makes one call, and reports whether it was served.
type caller func(context.Context) bool

// closedLoopRate returns the calls served in a second to callers that wait for their replies.
func closedLoopRate(callers int, call caller) float64 {
	var served atomic.Int64
	var running sync.WaitGroup
	from := time.Now().Add(warmUp / 2)
	until := from.Add(time.Second)
	for range callers {
		running.Go(func() {
			for time.Now().Before(until) {
				if call(context.Background()) && time.Now().After(from) && time.Now().Before(until) {
					served.Add(1)
				}
			}
		})
	}
	running.Wait()
	return float64(served.Load())
}

// loadResult is the calls that were served, with times counted from the start of the load.
type loadResult struct {
	capacity float64
	offered  float64 // calls in a second that were really sent
	served   []servedCall
}

type servedCall struct{ ended, took time.Duration }

// offerLoad sends calls on a schedule, whether or not earlier ones have been answered. A call's
// latency and deadline count from when it was due.
func offerLoad(capacity, times float64, call caller) loadResult {
	result := loadResult{capacity: capacity}
	var mu sync.Mutex
	var running sync.WaitGroup
	var outstanding atomic.Int64
	start := time.Now().Add(warmUp)
	for due := -warmUp; due < loadTime && time.Since(start) < loadTime; {
		at, rate := start.Add(due), capacity*times
		if due < 0 {
			rate = capacity / 2
		}
		due += time.Duration(float64(time.Second) / rate)
		time.Sleep(time.Until(at))
		if outstanding.Load() >= maxOutstanding {
			continue
		}
		if at.After(start) {
			result.offered += 1 / loadTime.Seconds()
		}
		outstanding.Add(1)
		running.Go(func() {
			defer outstanding.Add(-1)
			ctx, cancel := context.WithDeadline(context.Background(), at.Add(callDeadline))
			defer cancel()
			if call(ctx) {
				mu.Lock()
				defer mu.Unlock()
				result.served = append(result.served, servedCall{time.Since(start), time.Since(at)})
			}
		})
	}
	running.Wait()
	return result
}

// callInLoops has each caller make its next call as soon as the last is served, refused or timed out.
func callInLoops(capacity float64, callers int, duration time.Duration, call caller) loadResult {
	served := make([][]servedCall, callers)
	var running sync.WaitGroup
	start := time.Now()
	for i := range callers {
		running.Go(func() {
			for at := time.Now(); at.Sub(start) < duration; at = time.Now() {
				ctx, cancel := context.WithTimeout(context.Background(), callDeadline)
				if call(ctx) {
					served[i] = append(served[i], servedCall{time.Since(start), time.Since(at)})
				}
				cancel()
			}
		})
	}
	running.Wait()
	return loadResult{capacity: capacity, served: slices.Concat(served...)}
}

// latencies returns those of the calls that ended in a span of time, sorted.
func (r loadResult) latencies(from, to time.Duration) (sorted []time.Duration) {
	for _, c := range r.served {
		if c.ended >= from && c.ended < to {
			sorted = append(sorted, c.took)
		}
	}
	slices.Sort(sorted)
	return sorted
}

// String gives the goodput, as a share of the capacity, and its p99.
func (r loadResult) String() string {
	took := r.latencies(settled, loadTime)
	if len(took) == 0 {
		return "0%"
	}
	goodput := float64(len(took)) / (loadTime - settled).Seconds()
	return fmt.Sprintf("%.0f%%, p99 %d ms", 100*goodput/r.capacity, took[len(took)*99/100].Milliseconds())
}

// timeToGoodput says from when on every half second has 70% of the capacity in fast replies.
func (r loadResult) timeToGoodput() string {
	const span, step, fast, share = 500 * time.Millisecond, 50 * time.Millisecond, 500 * time.Millisecond, 0.7
	for from := loadTime - span; from >= 0; from -= step {
		quick, _ := slices.BinarySearch(r.latencies(from, from+span), fast)
		if float64(quick) >= share*r.capacity*span.Seconds() {
			continue
		}
		if from == loadTime-span {
			return "never"
		}
		return fmt.Sprintf("%.2f s", (from + step).Seconds())
	}
	return "0 s"
}
