package tracing

import (
	"context"
	"time"

	"go.opentelemetry.io/otel/attribute"
	"go.opentelemetry.io/otel/trace"

	"github.com/keelson/keelson/lifecycle"
)

// lifecycleSpans turns a controller's events into spans: a trace for the start and one for the
// stop, each with a span a service, and one for each restart.
type lifecycleSpans struct {
	tracer     trace.Tracer
	controller *lifecycle.Controller
	starting   bool
	restarts   map[string]trace.Span // by service, until it is up again
	stop       trace.Span            // nil until the stop begins
}

// newLifecycleSpans must be called before its service is ready, which holds the start open.
func newLifecycleSpans(tracer trace.Tracer, c *lifecycle.Controller) *lifecycleSpans {
	return &lifecycleSpans{tracer: tracer, controller: c, starting: c.Status().State == lifecycle.Starting, restarts: map[string]trace.Span{}}
}

func (s *lifecycleSpans) record(e lifecycle.Event) {
	switch {
	case e.Service == "":
		s.program(e)
	case e.Child != "":
		// A child that is detached while it backs off has no last event, so no span waits for one.
		if e.Err != nil && e.Kind != lifecycle.EventGaveUp {
			span := s.begin(nil, "fail", e.Service, e.Time)
			span.SetAttributes(attribute.String("keelson.child", text(e.Child)), attribute.Int("keelson.generation", e.Generation))
			finish(span, e.Err, trace.WithTimestamp(e.Time))
		}
	case s.stop != nil:
		if e.Kind == lifecycle.EventStopped || e.Kind == lifecycle.EventAbandoned {
			finish(s.begin(s.stop, "stop", e.Service, e.Time.Add(-e.Duration)), e.Err, trace.WithTimestamp(e.Time))
			fail(s.stop, e.Err)
		}
	case !s.starting:
		s.restart(e)
	}
}

func (s *lifecycleSpans) program(e lifecycle.Event) {
	if s.starting && e.Kind != lifecycle.EventStarted {
		s.starting = false
		s.start(e.Time, e.Err)
	}
	if e.Kind == lifecycle.EventStopping {
		s.stop = s.begin(nil, "stop", "", e.Time)
		s.stop.SetAttributes(attribute.String("keelson.stop.cause", text(e.Err.Error())))
	}
}

// start makes its spans from the status, since some services start before this one can listen.
func (s *lifecycleSpans) start(end time.Time, failure error) {
	status := s.controller.Status()
	root := s.begin(nil, "start", "", status.Began)
	for _, svc := range status.Services {
		if svc.LaunchedAt.IsZero() {
			continue
		}
		span := s.begin(root, "start", svc.Name, svc.LaunchedAt)
		span.SetAttributes(attribute.Stringer("keelson.phase", svc.Phase))
		if failure != nil && svc.StartDuration == 0 {
			finish(span, failure, trace.WithTimestamp(end))
		} else {
			span.End(trace.WithTimestamp(svc.LaunchedAt.Add(svc.StartDuration)))
		}
	}
	finish(root, failure, trace.WithTimestamp(end))
}

// restart spans a service's time away, with each step as an event.
func (s *lifecycleSpans) restart(e lifecycle.Event) {
	span := s.restarts[e.Service]
	if span == nil {
		if e.Kind != lifecycle.EventFailed && e.Kind != lifecycle.EventRestarting {
			return
		}
		span = s.begin(nil, "restart", e.Service, e.Time)
		s.restarts[e.Service] = span
	}
	step := []attribute.KeyValue{attribute.Int("keelson.generation", e.Generation)}
	if e.Err != nil {
		step = append(step, attribute.String("exception.message", text(e.Err.Error())))
	}
	span.AddEvent(e.Kind.String(), trace.WithTimestamp(e.Time), trace.WithAttributes(step...))
	fail(span, e.Err)
	if e.Kind == lifecycle.EventReady || e.Kind == lifecycle.EventGaveUp || e.Kind == lifecycle.EventAbandoned {
		span.End(trace.WithTimestamp(e.Time))
		delete(s.restarts, e.Service)
	}
}

// end closes what is open, since nothing can be exported after it.
func (s *lifecycleSpans) end() {
	for _, span := range s.restarts {
		span.End()
	}
	if s.stop != nil {
		s.stop.End()
	}
}

// begin starts a span about a service, or about the program if that is empty.
func (s *lifecycleSpans) begin(parent trace.Span, verb, service string, at time.Time) trace.Span {
	opts := []trace.SpanStartOption{trace.WithTimestamp(at)}
	if service != "" {
		verb += " " + text(service)
		opts = append(opts, trace.WithAttributes(attribute.String("keelson.service", text(service))))
	}
	_, span := s.tracer.Start(trace.ContextWithSpan(context.Background(), parent), verb, opts...)
	return span
}
