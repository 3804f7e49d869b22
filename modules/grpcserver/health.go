package grpcserver

import (
	"context"

	"google.golang.org/grpc/codes"
	healthpb "google.golang.org/grpc/health/grpc_health_v1"
	"google.golang.org/grpc/status"

	"github.com/keelson/keelson/probes"
)

// health answers the standard health service from the probe registry. It keeps no
// state of its own, so it cannot disagree with the HTTP probes.
type health struct {
	healthpb.UnimplementedHealthServer
	registry *probes.Registry
	kinds    map[string]probes.Kind // by the name that a client asks about
}

func newHealth(registry *probes.Registry) *health {
	return &health{registry: registry, kinds: map[string]probes.Kind{
		"": probes.Readiness, "readiness": probes.Readiness, "liveness": probes.Liveness,
	}}
}

// addService makes a service's name follow readiness.
func (h *health) addService(name string) { h.kinds[name] = probes.Readiness }

func (h *health) status(name string) healthpb.HealthCheckResponse_ServingStatus {
	switch kind, known := h.kinds[name]; {
	case !known:
		return healthpb.HealthCheckResponse_SERVICE_UNKNOWN
	case h.registry.Report(kind).Passes():
		return healthpb.HealthCheckResponse_SERVING
	}
	return healthpb.HealthCheckResponse_NOT_SERVING
}

func (h *health) Check(_ context.Context, req *healthpb.HealthCheckRequest) (*healthpb.HealthCheckResponse, error) {
	now := h.status(req.GetService())
	if now == healthpb.HealthCheckResponse_SERVICE_UNKNOWN {
		return nil, status.Error(codes.NotFound, "unknown service")
	}
	return &healthpb.HealthCheckResponse{Status: now}, nil
}

func (h *health) List(context.Context, *healthpb.HealthListRequest) (*healthpb.HealthListResponse, error) {
	all := make(map[string]*healthpb.HealthCheckResponse, len(h.kinds))
	for name := range h.kinds {
		all[name] = &healthpb.HealthCheckResponse{Status: h.status(name)}
	}
	return &healthpb.HealthListResponse{Statuses: all}, nil
}

func (h *health) Watch(req *healthpb.HealthCheckRequest, stream healthpb.Health_WatchServer) error {
	ctx, name := stream.Context(), req.GetService()
	sent, draining := healthpb.HealthCheckResponse_UNKNOWN, false
	for {
		changed, now := h.registry.Changed(), h.status(name)
		if draining && now == healthpb.HealthCheckResponse_SERVING && h.kinds[name] == probes.Readiness {
			now = healthpb.HealthCheckResponse_NOT_SERVING
		}
		if now != sent {
			if err := stream.Send(&healthpb.HealthCheckResponse{Status: now}); err != nil {
				return err
			}
			sent = now
		}
		if draining {
			return errDraining()
		}
		select {
		case <-changed:
		case <-Draining(ctx):
			draining = true
		case <-ctx.Done():
			return ctx.Err()
		}
	}
}
