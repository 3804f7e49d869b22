package httpserver

import (
	"errors"
	"net/http"
	"strconv"
	"time"

	"go.uber.org/zap"

	"github.com/keelson/keelson/modules/serving"
	"github.com/keelson/keelson/modules/spans"
)

// startSpan returns nil if the server is not traced.
func (x *exchange) startSpan() spans.Span {
	if x.Tracer == nil {
		return nil
	}
	r, scheme := x.original, "http"
	if r.TLS != nil {
		scheme = "https"
	}
	ctx, span := x.Tracer.Start(x.Tracer.Extract(x, spans.HTTPHeader(r.Header)), spanName(r.Method), spans.Server)
	span.SetString("http.request.method", knownMethod(r.Method))
	if knownMethod(r.Method) == otherMethod {
		span.SetString("http.request.method_original", r.Method)
	}
	span.SetString("url.scheme", scheme)
	span.SetString("url.path", r.URL.EscapedPath())
	x.request = *x.request.WithContext(ctx)
	return span
}

// record tells the metrics, the span and the access log of a request that has ended.
func (x *exchange) record(took time.Duration, span spans.Span, failure error) {
	p, r, status := x.pipeline, x.original, x.reply.status
	if p.metrics == nil && span == nil && !p.config.AccessLog {
		return
	}
	switch {
	case failure != nil && (status == 0 || !errors.Is(failure, http.ErrAbortHandler)):
		status = http.StatusInternalServerError
	case status == 0:
		status = http.StatusSwitchingProtocols // hijacked
	}
	method, route := knownMethod(r.Method), x.route()
	if p.metrics != nil {
		p.metrics.observe(labels{method, route, status}, took)
	}
	if span != nil {
		if route != unmatched {
			span.SetName(spanName(r.Method) + " " + route)
			span.SetString("http.route", route)
		}
		span.SetInt("http.response.status_code", status)
		if failure == nil && status >= http.StatusInternalServerError {
			failure = errors.New(http.StatusText(status))
			span.SetString(spans.ErrorType, strconv.Itoa(status))
		}
		span.End(failure)
	}
	if p.config.AccessLog && !x.admission.Refused() { // without the query, which may hold secrets
		serving.Logger(x.request.Context()).Info("request",
			zap.String("method", r.Method), zap.String("path", r.URL.EscapedPath()), zap.String("route", route), zap.Int("status", status),
			zap.Int64("bytes", x.reply.bytes), zap.Duration("duration", took), zap.String("remote", r.RemoteAddr), zap.String("proto", r.Proto))
	}
}

const otherMethod = "_OTHER"

// knownMethod keeps clients from making up labels.
func knownMethod(method string) string {
	switch method {
	case http.MethodGet, http.MethodHead, http.MethodPost, http.MethodPut, http.MethodPatch,
		http.MethodDelete, http.MethodConnect, http.MethodOptions, http.MethodTrace:
		return method
	}
	return otherMethod
}

func spanName(method string) string {
	if knownMethod(method) == otherMethod {
		return "HTTP"
	}
	return method
}
