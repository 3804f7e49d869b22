package gateway_test

import (
	"bufio"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"strings"
	"testing"

	"github.com/keelson/keelson/modules/internal/echotest"
	"github.com/keelson/keelson/modules/internal/tlstest"
)

func TestTheManualsCommandsWorkAgainstOrders(t *testing.T) {
	for _, tool := range []string{"curl", "grpcurl", "grpc-health-probe"} {
		if _, err := exec.LookPath(tool); err != nil && os.Getenv("CI") != "true" {
			t.Skip(err)
		}
	}
	manual, err := os.ReadFile("../../docs/grpcserver.md")
	if err != nil {
		t.Fatal(err)
	}
	scripts := regexp.MustCompile("(?s)```sh\n(.*?)```").FindAllStringSubmatch(string(manual), -1)
	if len(scripts) != 2 {
		t.Fatalf("the manual has %d scripts, not one without TLS and one with", len(scripts))
	}
	orders := filepath.Join(t.TempDir(), "orders")
	if out, err := exec.Command("go", "build", "-buildvcs=false", "-ldflags=-s -w", "-o", orders, "../../examples/orders").CombinedOutput(); err != nil {
		t.Fatalf("%v: %s", err, out)
	}

	ca := tlstest.New(t)
	pair := ca.Issue("orders")
	for _, script := range scripts {
		args := []string{"--ops.listen=", "--log.format=json"}
		for _, section := range []string{"--http", "--grpc"} {
			args = append(args, section+".listen=127.0.0.1:0")
			if strings.Contains(script[1], "ca.pem") {
				args = append(args, section+".tls.cert-file="+pair.CertFile, section+".tls.key-file="+pair.KeyFile)
			}
		}
		rest, grpc := runOrders(t, orders, args)
		commands := strings.NewReplacer("localhost:8080", rest, "localhost:50051", grpc, "ca.pem", ca.File).Replace(script[1])
		out, err := exec.CommandContext(echotest.Context(t), "sh", "-ec", commands).CombinedOutput()
		if err != nil || strings.Count(string(out), `"anvil"`) != 2 || !strings.Contains(string(out), "status: SERVING") {
			t.Errorf("%s%v:\n%s", commands, err, out)
		}
	}
}

// runOrders returns the addresses in the program's start line.
func runOrders(t *testing.T, program string, args []string) (rest, grpc string) {
	cmd := exec.CommandContext(echotest.Context(t), program, args...)
	cmd.Dir = t.TempDir()
	stderr, err := cmd.StderrPipe()
	if err == nil {
		err = cmd.Start()
	}
	if err != nil {
		t.Fatal(err)
	}
	t.Cleanup(func() {
		_ = cmd.Process.Kill() // Wait reports no more than that
		_ = cmd.Wait()
	})
	var log string
	for lines := bufio.NewScanner(stderr); lines.Scan(); {
		log += lines.Text() + "\n"
		address := func(service string) []string {
			return regexp.MustCompile(`\b` + service + `\W+(127\.0\.0\.1:\d+)`).FindStringSubmatch(lines.Text())
		}
		if rest, grpc := address("http"), address("grpc"); rest != nil && grpc != nil {
			return rest[1], grpc[1]
		}
	}
	t.Fatalf("orders did not start:\n%s", log)
	return "", ""
}
