package main

import (
	"fmt"
	"os"
	"path/filepath"
	"time"
)

func init() {
	only := func(run func(*meter)) []contender { return []contender{{keelson, run}} }
	add(row{group: wideGroup, name: "`orders`, from exec to ready on an empty store", contenders: only(func(m *meter) {
		withOrders(func(start func() int) { m.time(1, func() { start() }) })
	})}, row{group: wideGroup, name: "`orders`, CPU in an idle second", slow: true, contenders: only(func(m *meter) {
		withOrders(func(start func() int) {
			const idle = 5 // seconds, which takes in a round of checks
			pid := start()
			time.Sleep(time.Second)
			before := cpuTime(pid)
			time.Sleep(idle * time.Second)
			m.cost = (cpuTime(pid) - before) / idle
		})
	})}, row{group: wideGroup, name: "`orders`, resident memory when idle", bytes: true, contenders: only(func(m *meter) {
		withOrders(func(start func() int) {
			pid := start()
			time.Sleep(time.Second)
			var size, pages int
			must(fmt.Sscan(string(must(os.ReadFile(fmt.Sprintf("/proc/%d/statm", pid)))), &size, &pages))
			m.cost = float64(pages * os.Getpagesize())
		})
	})})
}

// withOrders gives use a function that starts the example and returns its pid once it is up.
func withOrders(use func(start func() int)) {
	store := must(os.MkdirTemp("", "orders"))
	defer os.RemoveAll(store)

	ordersBinary() // so that no row times the build
	var o orders
	use(func() int {
		o = startOrders(store, nil)
		return o.cmd.Process.Pid
	})
	kill(o.cmd)
}

// cpuTime returns the nanoseconds for which a process's threads have run.
func cpuTime(pid int) (total float64) {
	for _, file := range must(filepath.Glob(fmt.Sprintf("/proc/%d/task/*/schedstat", pid))) {
		var ran float64
		must(fmt.Sscan(string(must(os.ReadFile(file))), &ran))
		total += ran
	}
	return total
}
