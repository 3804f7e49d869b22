package docs_test

import (
	"bufio"
	"crypto/tls"
	"crypto/x509"
	"encoding/json"
	"encoding/pem"
	"fmt"
	"io"
	"net/http"
	"net/http/httptest"
	"os"
	"path/filepath"
	"strings"
	"sync/atomic"
	"testing"
)

func TestTheModuleOnItsPageWorksFromOutside(t *testing.T) {
	t.Parallel()
	f := newModuleFrom(t, "modules.md")
	f.run(t, "go", "build", "-ldflags=-s -w", "-o", "words")

	var sawSpan atomic.Bool
	collector := httptest.NewServer(http.HandlerFunc(func(_ http.ResponseWriter, req *http.Request) {
		if strings.Contains(string(must(io.ReadAll(req.Body))), "tally.word") {
			sawSpan.Store(true)
		}
	}))
	defer collector.Close()
	trusted := writeCertificate(t, f)

	f.env = []string{"OTEL_SDK_DISABLED=false", "WORDS_OPS_ADMIN_TOKEN=secret"}
	words := filepath.Join(f.dir, "words")
	server := f.command(t, words, "--ops.listen=127.0.0.1:0", "--tally.tls.cert-file=cert.pem", "--tally.tls.key-file=key.pem", "--tracing.endpoint="+collector.URL)
	log := bufio.NewScanner(must(server.StderrPipe()))
	if err := server.Start(); err != nil {
		t.Fatal(err)
	}
	var started struct{ Msg, Ops, Tally string }
	for started.Msg != "started" && log.Scan() {
		_ = json.Unmarshal(log.Bytes(), &started) // any other line is passed over
	}
	send := func(word string) string {
		conn := must(tls.Dial("tcp", started.Tally, &tls.Config{RootCAs: trusted}))
		defer conn.Close()
		fmt.Fprintln(conn, word)
		return strings.TrimSpace(must(bufio.NewReader(conn).ReadString('\n')))
	}
	get := func(path, token string) string {
		req := must(http.NewRequest(http.MethodGet, "http://"+started.Ops+path, nil))
		req.Header.Set("Authorization", "Bearer "+token)
		resp := must(http.DefaultClient.Do(req)) //nolint:bodyclose // it is closed, but must hides that
		defer resp.Body.Close()
		return fmt.Sprint(resp.StatusCode, " ", string(must(io.ReadAll(resp.Body))))
	}
	command := func(args ...string) string {
		return strings.Join(strings.Fields(f.run(t, words, append(args, "--ops.listen", started.Ops)...)), " ")
	}
	expect := func(got, want string) {
		t.Helper()
		if !strings.Contains(got, want) {
			t.Errorf("no %q in:\n%s", want, got)
		}
	}

	expect(send("help"), "1")
	expect(command("control", "restart", "tally"), "tally has restarted")
	expect(send("help"), "2") // on the same port, which the system chose
	expect(command("status"), "▲ help was asked for")
	expect(command("status"), "WORDS STATE COUNT LAST ERROR ▲ help counted 2")
	expect(get("/metrics", ""), "tally_lines_total 2")
	expect(get("/tally", "wrong"), "401 ")
	expect(get("/tally", "secret"), `200 {"help":2}`)

	if err := server.Process.Signal(os.Interrupt); err != nil {
		t.Fatal(err)
	}
	if err := server.Wait(); err != nil || !sawSpan.Load() {
		t.Errorf("it ended with %v; a span arrived: %v", err, sawSpan.Load())
	}
}

// writeCertificate writes cert.pem and key.pem, which are good for loopback.
func writeCertificate(t *testing.T, f folder) *x509.CertPool {
	donor := httptest.NewTLSServer(nil)
	defer donor.Close()
	pair := donor.TLS.Certificates[0]
	f.write(t, "cert.pem", string(pem.EncodeToMemory(&pem.Block{Type: "CERTIFICATE", Bytes: pair.Certificate[0]})))
	f.write(t, "key.pem", string(pem.EncodeToMemory(&pem.Block{Type: "PRIVATE KEY", Bytes: must(x509.MarshalPKCS8PrivateKey(pair.PrivateKey))})))
	pool := x509.NewCertPool()
	pool.AddCert(donor.Certificate())
	return pool
}
