package main

import (
	"context"
	"fmt"
	"os"
	"sync"
	"sync/atomic"
	"time"
)

func init() {
	const stored = 1_000_000
	add(row{group: storedGroup, name: fmt.Sprintf("Restart `orders` with %d orders stored", stored), cells: func() (own, others string) {
		return restartWithStored(stored), fmt.Sprintf("with %d: %s", stored/10, restartWithStored(stored/10))
	}})
}

// restartWithStored places n orders, stops the example, and gives the time and memory of its next start.
func restartWithStored(n int64) string {
	store := must(os.MkdirTemp("", "orders"))
	defer os.RemoveAll(store)
	o := startOrders(store, nil)
	o.withCaller(func(place caller) {
		var placed atomic.Int64
		var callers sync.WaitGroup
		for range 256 {
			callers.Go(func() {
				for placed.Add(1) <= n {
					awaitTrue(func() bool { return place(context.Background()) })
				}
			})
		}
		callers.Wait()
	})
	check(o.cmd.Process.Signal(os.Interrupt))
	check(o.cmd.Wait())

	began := time.Now()
	o = startOrders(store, nil)
	defer kill(o.cmd)
	return fmt.Sprintf("%v, %s", time.Since(began).Round(time.Millisecond), o.peakMemory())
}
