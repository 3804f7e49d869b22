package httpclient

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"net"
	"net/http"
	"net/url"
	"slices"
	"strconv"
	"strings"
	"sync"
	"time"

	"github.com/keelson/keelson/kernel/requestid"
	"github.com/keelson/keelson/lifecycle"
	"github.com/keelson/keelson/modules/internal/outbound"
	"github.com/keelson/keelson/modules/spans"
)

// RoundTrip sends a request. A URL with no host is taken to be under the section's. If the
// section's server cannot be connected to, the error wraps [lifecycle.ErrUnavailable], so a
// handler that returns it spends no attempt.
func (c *Client) RoundTrip(original *http.Request) (*http.Response, error) {
	ctx, cancel := outbound.WithDefaultDeadline(original.Context(), c.config.Current().Timeout)
	var p *pool
	req := original.Clone(ctx)
	err := c.current.Use(ctx, func(current *pool) error {
		p = current
		p.requests.Add(1)
		return nil
	})
	end := sync.OnceFunc(func() {
		cancel()
		if p != nil {
			p.requests.Done()
		}
	})
	if err == nil {
		err = p.completeURL(req)
	}
	if err != nil {
		end()
		if req.Body != nil {
			req.Body.Close()
		}
		return nil, err
	}

	resp, err := c.observe(req, func(req *http.Request) (*http.Response, error) { return c.send(p, req) })
	// After a 101 the body is the connection itself, which the context no longer controls.
	if err != nil || resp.StatusCode == http.StatusSwitchingProtocols {
		end()
		return resp, err
	}
	resp.Body = body{resp.Body, end}
	return resp, nil
}

// body ends its request when it has been read or closed.
type body struct {
	io.ReadCloser
	end func()
}

func (b body) Read(into []byte) (int, error) {
	n, err := b.ReadCloser.Read(into)
	if err != nil {
		b.end()
	}
	return n, err
}

func (b body) Close() error {
	defer b.end()
	return b.ReadCloser.Close()
}

func (p *pool) completeURL(req *http.Request) error {
	if req.URL.Host != "" {
		return nil
	}
	if p.base == nil {
		return fmt.Errorf("the URL has no host, and %s.url is not set", p.config.Name)
	}
	var whole url.URL
	if previous := req.Response; previous != nil {
		// http.Client has resolved the redirect against the URL without its base, so do that again.
		location, err := previous.Location()
		if err != nil {
			return err
		}
		whole = *location
		whole.User = p.base.User
	} else {
		whole = under(*p.base, req.URL)
	}
	if whole.User != nil && req.Header.Get("Authorization") == "" {
		password, _ := whole.User.Password()
		req.SetBasicAuth(whole.User.Username(), password)
	}
	whole.User = nil
	req.URL = &whole
	return nil
}

// under appends the path and the query of relative to those of base.
func under(base url.URL, relative *url.URL) url.URL {
	if relative.Path != "" {
		join := func(a, b string) string { return strings.TrimSuffix(a, "/") + "/" + strings.TrimPrefix(b, "/") }
		base.Path, base.RawPath = join(base.Path, relative.Path), join(base.EscapedPath(), relative.EscapedPath())
	}
	base.RawQuery = strings.Trim(base.RawQuery+"&"+relative.RawQuery, "&")
	return base
}

// send makes the request, and its retries.
func (c *Client) send(p *pool, req *http.Request) (*http.Response, error) {
	for retry := 1; ; retry++ {
		resp, err := p.next().RoundTrip(req)
		p.noteError(req, err)
		if err == nil && !isUnavailable(resp.StatusCode) {
			c.budget.Succeeded()
			return resp, nil
		}
		if retry > p.config.Retries || !mayRepeat(req) || !c.budget.AwaitRetry(req.Context(), retry, retryAfter(resp)) {
			return resp, p.explain(req, err)
		}
		c.metrics.Retried()
		if resp != nil {
			resp.Body.Close()
		}
		if req.GetBody != nil {
			again := *req
			again.Body, err = req.GetBody()
			if err != nil {
				return nil, err
			}
			req = &again
		}
	}
}

// explain marks only the section's own server as a dependency. Any other URL may simply be wrong.
func (p *pool) explain(req *http.Request, err error) error {
	failure, _ := errors.AsType[*net.OpError](err)
	if failure != nil && failure.Op == "dial" && p.base != nil && req.URL.Host == p.base.Host {
		return fmt.Errorf("%s is %w: %w", p.config.Name, lifecycle.ErrUnavailable, err)
	}
	return err
}

func isUnavailable(code int) bool {
	return code == http.StatusBadGateway || code == http.StatusServiceUnavailable || code == http.StatusGatewayTimeout
}

func mayRepeat(req *http.Request) bool {
	methods := []string{"", http.MethodGet, http.MethodHead, http.MethodOptions, http.MethodTrace, http.MethodPut, http.MethodDelete}
	idempotent := slices.Contains(methods, req.Method) || req.Header.Get("Idempotency-Key") != ""
	return idempotent && (req.Body == nil || req.Body == http.NoBody || req.GetBody != nil)
}

// retryAfter is how long the server has asked the client to wait.
func retryAfter(resp *http.Response) time.Duration {
	if resp == nil {
		return 0
	}
	value := resp.Header.Get("Retry-After")
	if date, err := http.ParseTime(value); err == nil {
		return time.Until(date)
	}
	seconds, _ := strconv.ParseInt(value, 10, 32) // 0 if it is absent
	return time.Duration(seconds) * time.Second
}

// observe adds the request's id and trace, and records the result of send.
func (c *Client) observe(req *http.Request, send func(*http.Request) (*http.Response, error)) (*http.Response, error) {
	if id := requestid.From(req.Context()); id != "" && req.Header.Get(requestid.Header) == "" {
		req.Header.Set(requestid.Header, id)
	}
	method, began := cmp.Or(req.Method, http.MethodGet), time.Now()
	var span spans.Span
	if tracer := c.options.Tracer; tracer != nil {
		var ctx context.Context
		ctx, span = tracer.Start(req.Context(), method, spans.Client)
		tracer.Inject(ctx, spans.HTTPHeader(req.Header))
		span.SetString("http.request.method", method)
		span.SetString("server.address", req.URL.Hostname())
		span.SetString("url.full", req.URL.Scheme+"://"+req.URL.Host+req.URL.EscapedPath()) // a query may hold secrets
	}

	resp, err := send(req)
	code, failure := "error", err
	if err == nil {
		code = strconv.Itoa(resp.StatusCode)
	}
	c.metrics.Ended(method, code, began)
	if span == nil {
		return resp, err
	}
	if err == nil {
		span.SetInt("http.response.status_code", resp.StatusCode)
		if resp.StatusCode >= http.StatusBadRequest {
			span.SetString(spans.ErrorType, code)
			failure = errors.New(resp.Status)
		}
	}
	span.End(failure)
	return resp, err
}
