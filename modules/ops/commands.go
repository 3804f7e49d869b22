package ops

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"net"
	"net/http"
	"net/url"
	"os"
	"strings"
	"time"

	"golang.org/x/term"

	"github.com/keelson/keelson/kernel"
	"github.com/keelson/keelson/kernel/config"
	"github.com/keelson/keelson/modules/ops/internal/status"
	"github.com/keelson/keelson/modules/serving"
	"github.com/keelson/keelson/probes"
)

const (
	commandTimeout = 5 * time.Second
	largestAnswer  = 64 << 20
)

func statusCommand(ctx context.Context, store *config.Store, args []string) error {
	if len(args) > 1 {
		return kernel.ErrUsage
	}
	query := strings.Join(args, "")
	_, body, err := ask(ctx, store, "/status?q="+url.QueryEscape(query))
	if err != nil {
		return err
	}
	colour := term.IsTerminal(int(os.Stdout.Fd())) && os.Getenv("NO_COLOR") == ""
	text, err := status.Text(body, query, colour)
	if err != nil {
		return fmt.Errorf("what answers at %s gave no status document: %w", store.Text("ops.listen"), err)
	}
	_, err = fmt.Print(text)
	return err
}

func probeCommand(ctx context.Context, store *config.Store, args []string) error {
	if len(args) != 1 || args[0] != "ready" && args[0] != "health" {
		return kernel.ErrUsage
	}
	code, body, err := ask(ctx, store, "/"+args[0])
	if err != nil {
		return err
	}
	var report struct {
		Status   *probes.Status
		Problems []probes.Result
	}
	if json.Unmarshal(body, &report) != nil || report.Status == nil {
		return fmt.Errorf("what answers at %s gave no probe report", store.Text("ops.listen"))
	}
	verdict := status.ProbeText(args[0], probes.Report{Status: *report.Status, Problems: report.Problems})
	if code != http.StatusOK {
		return errors.New(verdict)
	}
	fmt.Println(verdict)
	return nil
}

// ask gets a path from the instance that listens where ops.listen says. It uses no
// proxy and follows no redirect.
func ask(ctx context.Context, store *config.Store, path string) (code int, body []byte, err error) {
	listen := store.Text("ops.listen")
	network, address, err := reach(listen)
	if err != nil {
		return 0, nil, err
	}
	transport := &http.Transport{DisableKeepAlives: true, DialContext: func(ctx context.Context, _, _ string) (net.Conn, error) {
		return new(net.Dialer).DialContext(ctx, network, address)
	}}
	ctx, cancel := context.WithTimeoutCause(ctx, commandTimeout, fmt.Errorf("silent for %v", commandTimeout))
	defer cancel()
	req, err := http.NewRequestWithContext(ctx, http.MethodGet, "http://localhost"+path, nil)
	if err != nil {
		return 0, nil, err
	}
	resp, err := transport.RoundTrip(req)
	if err != nil {
		return 0, nil, fmt.Errorf("no answer at %s: %w (is it running, and with this --ops.listen?)", listen, err)
	}
	defer resp.Body.Close()
	if resp.StatusCode != http.StatusOK && resp.StatusCode != http.StatusServiceUnavailable {
		return 0, nil, fmt.Errorf("GET %s at %s: %s", path, listen, status.Printable(resp.Status))
	}
	if body, err = io.ReadAll(io.LimitReader(resp.Body, largestAnswer)); err != nil {
		return 0, nil, fmt.Errorf("GET %s at %s: %w", path, listen, err)
	}
	return resp.StatusCode, body, nil
}

// reach turns an address to listen on into one to dial.
func reach(listen string) (network, address string, err error) {
	if listen == "" {
		return "", "", errors.New("ops.listen is empty, so there is no server to ask")
	}
	if network, address = serving.SplitAddress(listen); network == "unix" {
		return network, address, nil
	}
	host, port, err := net.SplitHostPort(address)
	if err != nil {
		return "", "", fmt.Errorf("ops.listen: %w", err)
	}
	if port == "0" {
		return "", "", errors.New("ops.listen has port 0: pass --ops.listen with the address in the program's start line")
	}
	if host == "" || net.ParseIP(host).IsUnspecified() {
		host = "127.0.0.1" // a wildcard listener of either family takes both
	}
	return network, net.JoinHostPort(host, port), nil
}
