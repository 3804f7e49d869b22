package main

import (
	"bufio"
	"io"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"sync"
)

// Each builds a program, and returns its path.
var (
	ordersBinary = sync.OnceValue(func() string { return buildProgram("../..", "./examples/orders", "orders") })
	bareBinary   = sync.OnceValue(func() string { return buildProgram(".", "./bare", "bare") })
)

// buildProgram builds a package of the module in dir, and returns the path of the program.
func buildProgram(dir, pkg, name string) string {
	binary := must(filepath.Abs("../../.bin/" + name))
	build := exec.Command("go", "build", "-C", dir, "-o", binary, pkg)
	build.Stderr = os.Stderr
	check(build.Run())
	return binary
}

// orders is a running process of the example, or of its bare peer.
type orders struct {
	cmd        *exec.Cmd
	http, grpc string
}

// startOrders returns once the example is up. A nil env is this process's.
func startOrders(store string, env []string, args ...string) orders {
	return startProgram(ordersBinary(), store, env, append(args, "--ops.listen=127.0.0.1:0"))
}

// startBare is startOrders for the peer.
func startBare(store string, env []string, args ...string) orders {
	return startProgram(bareBinary(), store, env, args)
}

func startProgram(binary, store string, env, args []string) orders {
	o := orders{http: unusedAddress(), grpc: unusedAddress()}
	o.cmd = exec.Command(binary, append(args, "--nats.store-dir", store, "--http.listen", o.http, "--grpc.listen", o.grpc)...)
	o.cmd.Env = env
	stderr := must(o.cmd.StderrPipe())
	check(o.cmd.Start())
	var last string
	for log := bufio.NewScanner(stderr); !strings.Contains(last, `"msg":"started"`); last = log.Text() {
		if !log.Scan() {
			panic(binary + " did not start: " + last)
		}
	}
	go io.Copy(io.Discard, stderr) //nolint:errcheck // it ends with the process
	return o
}
