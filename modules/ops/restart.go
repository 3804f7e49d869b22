package ops

import (
	"context"
	"fmt"
	"net/http"

	"github.com/keelson/keelson/lifecycle"
	"github.com/keelson/keelson/modules/ops/internal/status"
	"github.com/keelson/keelson/probes"
)

// restarted is the result of a restart.
type restarted struct {
	Service    string          `json:"service"`
	State      lifecycle.State `json:"state"`
	Generation int             `json:"generation,omitzero"` // left out for a child
	// pending is set when the service is this server, whose next generation waits for the answer.
	pending bool
}

func (s *Server) restart(ctx context.Context, path string) (restarted, error) {
	if err := s.controller.Restart(ctx, path); err != nil {
		return restarted{}, err
	}
	self, inService := lifecycle.Self(ctx)
	result := restarted{Service: path, pending: inService && self.Name() == path}
	result.State, _ = s.controller.ServiceState(path)
	for _, service := range s.controller.Status().Services {
		if service.Name == path {
			result.Generation = service.Generation
		}
	}
	return result, nil
}

func (s *Server) restartControl() probes.Control {
	return probes.Control{
		Name: status.RestartControl, Label: "Restart", Help: "restart a service, or a child such as tenants/acme",
		Params: []probes.Param{{Name: "service"}},
		Run: func(ctx context.Context, call probes.Call) (probes.Answer, error) {
			result, err := s.restart(ctx, call.Args[0])
			if result.pending {
				return probes.Answer{Message: result.Service + " restarts after this answer"}, err
			}
			return probes.Answer{Message: fmt.Sprintf("%s has restarted, and is %v", result.Service, result.State)}, err
		},
	}
}

// serveRestart serves POST /services/{name}/restart.
func (s *Server) serveRestart(w http.ResponseWriter, req *http.Request) {
	path := req.PathValue("name")
	var result restarted
	err := s.perform(w, req, status.RestartControl, []string{path}, func(ctx context.Context) (err error) {
		result, err = s.restart(ctx, path)
		return err
	})
	switch {
	case err != nil:
		refuse(w, failureCode(err), err.Error())
	case result.pending:
		reply(w, http.StatusAccepted, result)
	default:
		reply(w, http.StatusOK, result)
	}
}
