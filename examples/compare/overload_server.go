package main

import (
	"context"
	"crypto/sha256"
	"fmt"
	"io"
	"net"
	"net/http"
	"os"
	"runtime"
	"strings"
	"time"

	"github.com/failsafe-go/failsafe-go/adaptivelimiter"
	"github.com/zeromicro/go-zero/core/load"
	"github.com/zeromicro/go-zero/core/logx"

	"github.com/keelson/keelson/lifecycle"
	"github.com/keelson/keelson/modules/httpserver"
	"github.com/keelson/keelson/modules/overload"
)

// The kinds of work, and the protections beside Keelson's.
const (
	cpuBound, dependencyBound     = "CPU-bound", "dependency-bound"
	unprotected, goZero, failsafe = "unprotected", "go-zero", "failsafe-go"
)

func init() { logx.Disable() } // go-zero would print its statistics into the table

// serveUnderLoad is the server's process. It prints its address, and serves until its input ends.
func serveUnderLoad(spec string) {
	serve := func(address net.Addr) {
		fmt.Println(address)
		must(io.Copy(io.Discard, os.Stdin))
	}
	switch work, protection, _ := strings.Cut(spec, ","); {
	case work == cpuBound, work == dependencyBound:
		serveWork(work, protection, serve)
	case protection == keelson:
		refuseWithKeelson(work, serve)
	default:
		refuseWithBareServer(work, serve)
	}
}

// serveWork runs every protection in the same HTTP server, so that nothing else differs.
func serveWork(work, protection string, serve func(net.Addr)) {
	handler := hashes
	if work == dependencyBound {
		handler = waitsForPool()
	}
	config := httpserver.DefaultConfig()
	config.Listen = "127.0.0.1:0"
	if protection != keelson {
		config.Overload = overload.Config{}
	}
	switch protection {
	case goZero:
		handler = withGoZero(handler)
	case failsafe:
		handler = withFailsafe(handler)
	}
	server := must(httpserver.New(config, httpserver.Options{}))
	check(server.Handle("/", http.HandlerFunc(handler)))
	c := lifecycle.NewController(lifecycle.WithLogger(quietInfoLogger()))
	check(c.Register("http", server))
	check(c.Start(context.Background()))
	serve(server.Addr())
}

// hashes takes the CPU for 3.5 ms. It counts the time for which it runs and not its rounds, since
// the speed of a shared core drifts by a fifth between measuring the capacity and offering the load.
func hashes(w http.ResponseWriter, _ *http.Request) {
	const cost, longestRound = 3500 * time.Microsecond, 50 * time.Microsecond // a longer one was preempted
	var sum [sha256.Size]byte
	for ran := time.Duration(0); ran < cost; {
		began := time.Now()
		for range 200 {
			sum = sha256.Sum256(sum[:])
		}
		ran += min(time.Since(began), longestRound)
	}
	fmt.Fprintf(w, "%x", sum)
}

// waitsForPool is a dependency that does three calls at once, of 10 ms each.
func waitsForPool() http.HandlerFunc {
	slots := make(chan struct{}, 3)
	return func(_ http.ResponseWriter, r *http.Request) {
		select {
		case slots <- struct{}{}:
			time.Sleep(10 * time.Millisecond)
			<-slots
		case <-r.Context().Done():
		}
	}
}

func withGoZero(next http.HandlerFunc) http.HandlerFunc {
	// Its default is 90% of all cores, of which the server has only some.
	shedder := load.NewAdaptiveShedder(load.WithCpuThreshold(int64(900 * runtime.GOMAXPROCS(0) / runtime.NumCPU())))
	return func(w http.ResponseWriter, r *http.Request) {
		promise, err := shedder.Allow()
		if err != nil {
			w.WriteHeader(http.StatusServiceUnavailable)
			return
		}
		next(w, r)
		if r.Context().Err() != nil {
			promise.Fail()
		} else {
			promise.Pass()
		}
	}
}

func withFailsafe(next http.HandlerFunc) http.HandlerFunc {
	limiter := adaptivelimiter.NewWithDefaults[any]()
	return func(w http.ResponseWriter, r *http.Request) {
		permit, admitted := limiter.TryAcquirePermit()
		if !admitted {
			w.WriteHeader(http.StatusServiceUnavailable)
			return
		}
		next(w, r)
		if r.Context().Err() != nil {
			permit.Drop()
		} else {
			permit.Record()
		}
	}
}
