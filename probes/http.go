package probes

import (
	"encoding/json"
	"net/http"
)

// Handler answers the readiness or the liveness probe with its [Report] as
// JSON: 200 if it passes, else 503.
func (r *Registry) Handler(kind Kind) http.Handler {
	return jsonHandler(func() (int, []byte) {
		a := r.answer(kind)
		if !a.report.Passes() {
			return http.StatusServiceUnavailable, a.body
		}
		return http.StatusOK, a.body
	})
}

// StatusHandler serves [Registry.Document] as JSON, with 200 whatever the
// program's health.
func (r *Registry) StatusHandler() http.Handler {
	return jsonHandler(func() (int, []byte) {
		body, err := json.Marshal(r.Document())
		if err != nil {
			body, _ = json.Marshal(map[string]string{"error": err.Error()}) // strings always encode
			return http.StatusInternalServerError, body
		}
		return http.StatusOK, append(body, '\n')
	})
}

// Routes returns the probe handlers by their usual paths: /health, /healthz and
// /livez for liveness, /ready and /readyz for readiness.
func (r *Registry) Routes() map[string]http.Handler {
	live, ready := r.Handler(Liveness), r.Handler(Readiness)
	return map[string]http.Handler{"/health": live, "/healthz": live, "/livez": live, "/ready": ready, "/readyz": ready}
}

type jsonHandler func() (code int, body []byte)

func (answer jsonHandler) ServeHTTP(w http.ResponseWriter, req *http.Request) {
	h := w.Header()
	if req.Method != http.MethodGet && req.Method != http.MethodHead {
		h.Set("Allow", "GET, HEAD")
		http.Error(w, "use GET or HEAD", http.StatusMethodNotAllowed)
		return
	}
	code, body := answer()
	values := []string{"application/json", "no-store"} // one allocation for both
	h["Content-Type"], h["Cache-Control"] = values[:1:1], values[1:]
	w.WriteHeader(code)
	if req.Method == http.MethodGet {
		_, _ = w.Write(body) // a prober that left needs no answer
	}
}
