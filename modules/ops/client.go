package ops

import (
	"context"
	"errors"
	"fmt"
	"io"
	"net"
	"net/http"
	"net/url"
	"strings"
	"time"

	"github.com/keelson/keelson/kernel/config"
	"github.com/keelson/keelson/modules/ops/internal/status"
	"github.com/keelson/keelson/modules/serving"
)

const (
	answerTimeout = 5 * time.Second
	maxAnswer     = 64 << 20
)

var errOtherToken = errors.New("another ops.admin-token")

// client is how the commands reach the running instance that has the same configuration.
// It uses no proxy and follows no redirect.
type client struct {
	listen string
	token  config.Secret // sent only if it is set
}

func newClient(store *config.Store) client { return client{listen: store.Text("ops.listen")} }

// get returns the answer of a route that replies at once.
func (c client) get(ctx context.Context, path string) (code int, body []byte, err error) {
	ctx, cancel := context.WithTimeoutCause(ctx, answerTimeout, fmt.Errorf("silent for %v", answerTimeout))
	defer cancel()
	resp, err := c.send(ctx, http.MethodGet, path, nil)
	if err != nil {
		return 0, nil, err
	}
	defer resp.Body.Close()
	if resp.StatusCode == http.StatusUnauthorized {
		return 0, nil, fmt.Errorf("the instance at %s has %w", c.listen, errOtherToken)
	}
	if resp.StatusCode != http.StatusOK && resp.StatusCode != http.StatusServiceUnavailable {
		return 0, nil, fmt.Errorf("GET %s at %s: %s", path, c.listen, status.Printable(resp.Status))
	}
	body, err = io.ReadAll(io.LimitReader(resp.Body, maxAnswer))
	if err != nil {
		return 0, nil, fmt.Errorf("GET %s at %s: %w", path, c.listen, err)
	}
	return resp.StatusCode, body, nil
}

func (c client) send(ctx context.Context, method, path string, form url.Values) (*http.Response, error) {
	network, address, err := dialAddress(c.listen)
	if err != nil {
		return nil, err
	}
	req, err := http.NewRequestWithContext(ctx, method, "http://localhost"+path, strings.NewReader(form.Encode()))
	if err != nil {
		return nil, err
	}
	req.Header.Set("Content-Type", "application/x-www-form-urlencoded")
	if c.token != "" {
		req.Header.Set("Authorization", "Bearer "+string(c.token))
	}
	transport := &http.Transport{DisableKeepAlives: true, DialContext: func(ctx context.Context, _, _ string) (net.Conn, error) {
		return new(net.Dialer).DialContext(ctx, network, address)
	}}
	resp, err := transport.RoundTrip(req)
	if err != nil {
		return nil, fmt.Errorf("no answer at %s: %w (is it running, and with this --ops.listen?)", c.listen, err)
	}
	return resp, nil
}

// dialAddress turns an address to listen on into one to dial.
func dialAddress(listen string) (network, address string, err error) {
	if listen == "" {
		return "", "", errors.New("ops.listen is empty, so there is no server to ask")
	}
	if strings.HasPrefix(listen, "systemd:") {
		return "", "", errors.New("ops.listen names a socket from systemd: pass --ops.listen with that socket's address")
	}
	network, address = serving.SplitAddress(listen)
	if network == "unix" {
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
