package tracing

import (
	"cmp"
	"fmt"
	"net/url"
	"os"
	"strings"
	"time"

	"go.opentelemetry.io/otel/propagation"

	"github.com/keelson/keelson/kernel/config"
)

// Config is the section "tracing". The OTEL_* variables say the rest.
type Config struct {
	Endpoint     config.URL    `help:"base URL of an OTLP collector, in place of OTEL_EXPORTER_OTLP_ENDPOINT"`
	FlushTimeout time.Duration `help:"how long the last spans get to reach the collector when the program stops"`
	Global       bool          `live:"false" help:"make the provider and the propagator OpenTelemetry's globals; unless set, Main does so if the program has not"`
}

// DefaultConfig returns the defaults.
func DefaultConfig() Config { return Config{FlushTimeout: 2 * time.Second} }

// Validate reports a setting that cannot work.
func (c Config) Validate() error {
	if c.FlushTimeout <= 0 {
		return fmt.Errorf("tracing.flush-timeout must be positive, and is %v", c.FlushTimeout)
	}
	return checkEndpoint("tracing.endpoint", string(c.Endpoint))
}

// checkEndpoint matters because the exporters pass over a URL that they cannot read, and
// send to their default endpoint instead.
func checkEndpoint(source, endpoint string) error {
	if endpoint == "" {
		return nil
	}
	if u, err := url.Parse(endpoint); err != nil || u.Hostname() == "" || u.Scheme != "http" && u.Scheme != "https" {
		return fmt.Errorf("%s must be an http or https URL with a host, such as http://collector:4318", source)
	}
	return nil
}

// environment is the part of the OTEL_* variables that the SDK leaves to its caller.
type environment struct {
	enabled            bool // spans are made
	propagates         bool // traces are passed on, which they are even with the SDK disabled
	unknownPropagators []string
	protocol           string // empty if nothing is exported
	propagator         propagation.TextMapPropagator
}

const protocolGRPC = "grpc"

func readEnvironment(c Config) (environment, error) {
	variable := func(name string) string { return strings.TrimSpace(os.Getenv(name)) }
	word := func(name string) string { return strings.ToLower(variable(name)) }
	const endpoint, tracesEndpoint = "OTEL_EXPORTER_OTLP_ENDPOINT", "OTEL_EXPORTER_OTLP_TRACES_ENDPOINT"

	exporter := word("OTEL_TRACES_EXPORTER")
	wanted := cmp.Or(exporter, string(c.Endpoint), variable(endpoint), variable(tracesEndpoint)) != ""
	disabled := word("OTEL_SDK_DISABLED") == "true"
	if !wanted && (!disabled || word("OTEL_PROPAGATORS") == "") {
		return environment{propagator: propagation.NewCompositeTextMapPropagator()}, nil
	}
	p := environment{enabled: !disabled, propagates: true}
	p.propagator, p.unknownPropagators = newPropagator(cmp.Or(word("OTEL_PROPAGATORS"), "tracecontext,baggage"))
	if disabled || exporter == "none" {
		return p, nil
	}
	if exporter != "" && exporter != "otlp" {
		return p, fmt.Errorf("OTEL_TRACES_EXPORTER must be otlp or none, and is %q", exporter)
	}
	p.protocol = cmp.Or(word("OTEL_EXPORTER_OTLP_TRACES_PROTOCOL"), word("OTEL_EXPORTER_OTLP_PROTOCOL"), "http/protobuf")
	if p.protocol != "http/protobuf" && p.protocol != "http/json" && p.protocol != protocolGRPC {
		return p, fmt.Errorf("OTEL_EXPORTER_OTLP_PROTOCOL and OTEL_EXPORTER_OTLP_TRACES_PROTOCOL must be http/protobuf, http/json or grpc, not %q", p.protocol)
	}
	return p, cmp.Or(checkEndpoint(endpoint, variable(endpoint)), checkEndpoint(tracesEndpoint, variable(tracesEndpoint)))
}

func newPropagator(names string) (_ propagation.TextMapPropagator, unknown []string) {
	var all []propagation.TextMapPropagator
	for name := range strings.SplitSeq(names, ",") {
		switch strings.TrimSpace(name) {
		case "tracecontext":
			all = append(all, propagation.TraceContext{})
		case "baggage":
			all = append(all, propagation.Baggage{})
		case "none", "":
		default:
			unknown = append(unknown, strings.TrimSpace(name))
		}
	}
	return propagation.NewCompositeTextMapPropagator(all...), unknown
}
