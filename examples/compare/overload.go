package main

import (
	"bufio"
	"context"
	"fmt"
	"io"
	"net"
	"net/http"
	"os"
	"os/exec"
	"runtime"
	"strings"
	"time"

	"github.com/keelson/keelson/kernel/config"
	"github.com/keelson/keelson/modules/overload"
)

func init() {
	add(row{group: wideGroup, name: "Admit and end a call under normal load", contenders: []contender{{keelson, admitCalls}}})
	for _, work := range []string{cpuBound, dependencyBound} {
		with := func(protection string, use func(caller)) { withLoadedServer(work, protection, use) }
		addOverloadRows(work, 8, with)
		addLoopRow(work+", 2,000", 8, 2000, with)
		addLoopRow(work+", 5,000", 8, 5000, with)
		add(row{group: overloadGroup, name: "Time to goodput, " + work, cells: func() (own, others string) {
			capacity := capacityOf(8, with)
			return compareUnderLoad(capacity, 10, with, []string{goZero, failsafe}, func(r loadResult) string {
				return fmt.Sprintf("%s, then %v", r.timeToGoodput(), r)
			})
		}})
	}
}

// admitCalls times all that the protection adds to a call, which is too little to show beside a server without it.
func admitCalls(m *meter) {
	route := must(overload.New(config.Fixed(overload.DefaultConfig()), "bench", overload.Options{})).Route("call")
	ctx, cancel := context.WithTimeout(context.Background(), time.Hour)
	defer cancel()
	m.loop(1, 500_000, func(int) {
		var call overload.Call
		if !route.RefuseEarly() {
			check(call.Admit(ctx, route))
		}
		call.End()
	})
}

// loadTarget starts a server with the given protection, and gives use a way to call it.
type loadTarget func(protection string, use func(caller))

// addOverloadRows measures goodput and p99 at multiples of what so many callers get served.
func addOverloadRows(work string, callers int, with loadTarget) {
	for _, times := range []float64{1, 3, 10} {
		add(row{group: overloadGroup, name: fmt.Sprintf("Goodput, %s, at %gx", work, times), cells: func() (own, others string) {
			return compareUnderLoad(capacityOf(callers, with), times, with, []string{unprotected}, loadResult.String)
		}})
	}
}

// addLoopRow measures callers that make their next call as soon as the last is served, refused or timed out.
func addLoopRow(work string, capacityCallers, callers int, with loadTarget) {
	add(row{group: overloadGroup, name: "Goodput, " + work + " callers that call again at once", cells: func() (own, others string) {
		capacity := capacityOf(capacityCallers, with)
		measure := func(protection string) (text string) {
			with(protection, func(call caller) { text = callInLoops(capacity, callers, loadTime, call).String() })
			return text
		}
		return measure(keelson), unprotected + " " + measure(unprotected)
	}})
}

func capacityOf(callers int, with loadTarget) (capacity float64) {
	with(unprotected, func(call caller) { capacity = closedLoopRate(callers*serverCores(), call) })
	return capacity
}

func compareUnderLoad(capacity, times float64, with loadTarget, peers []string, describe func(loadResult) string) (own, others string) {
	run := func(protection string) (text string) {
		with(protection, func(call caller) {
			var result loadResult
			stolen := stolenShare(func() { result = offerLoad(capacity, times, call) })
			text = describe(result)
			if stolen > 0.05 {
				text += fmt.Sprintf(" (the host took %.0f%% of the CPU)", 100*stolen)
			}
			if reached := result.offered / capacity; reached < 0.95*times {
				text += fmt.Sprintf(" (the load reached %.1fx)", reached)
			}
		})
		return text
	}
	own = fmt.Sprintf("%s; capacity %.0f/s", run(keelson), capacity)
	var theirs []string
	for _, peer := range peers {
		theirs = append(theirs, peer+" "+run(peer))
	}
	return own, strings.Join(theirs, "; ")
}

// serverCores leaves the other half of the machine to the load.
func serverCores() int { return max(1, min(2, runtime.NumCPU()/2)) }

func serverEnvironment() []string {
	return append(os.Environ(), fmt.Sprint("GOMAXPROCS=", serverCores()))
}

// withServerProcess runs serveUnderLoad in another process.
func withServerProcess(spec string, use func(address string, pid int)) {
	cmd := exec.Command(must(os.Executable()), "-serve", spec)
	cmd.Env, cmd.Stderr = serverEnvironment(), os.Stderr
	must(cmd.StdinPipe()) // the server ends with it, should this process die
	output := bufio.NewReader(must(cmd.StdoutPipe()))
	check(cmd.Start())
	defer kill(cmd)
	address := strings.TrimSpace(must(output.ReadString('\n')))
	defer separateCores(cmd.Process.Pid)()
	use(address, cmd.Process.Pid)
}

func withLoadedServer(work, protection string, use func(caller)) {
	withServerProcess(work+","+protection, func(address string, _ int) { withHTTPCaller(address, use) })
}

func withHTTPCaller(address string, use func(caller)) {
	request := must(http.NewRequest(http.MethodGet, "http://"+address, nil))
	client := &http.Transport{MaxIdleConnsPerHost: maxOutstanding, DialContext: (&net.Dialer{Timeout: callDeadline}).DialContext}
	defer client.CloseIdleConnections()
	use(func(ctx context.Context) bool {
		reply, err := client.RoundTrip(request.WithContext(ctx))
		if err != nil {
			return false
		}
		defer reply.Body.Close()
		_, err = io.Copy(io.Discard, reply.Body)
		return err == nil && reply.StatusCode == http.StatusOK
	})
}

// kill ends a server at once, since an unprotected one may have minutes of work queued.
func kill(cmd *exec.Cmd) {
	check(cmd.Process.Kill())
	_ = cmd.Wait() // it reports the signal
}
