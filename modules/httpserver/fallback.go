package httpserver

import "net/http"

// wrongMethod answers 405 in place of the fallback's 404, if only the fallback kept the
// mux from doing so.
func (w *reply) wrongMethod() bool {
	if rt := w.x.reached.Load(); rt == nil || rt.kind != fallback || w.x.reported.Load() != nil {
		return false
	}
	h, pattern := w.x.pipeline.ordinary.Handler(w.x.original)
	if pattern != "" {
		return false
	}
	answer := headerOnly{}
	h.ServeHTTP(answer, w.x.original) // the mux's own 404 or 405
	if answer["Allow"] == nil {
		return false
	}
	w.Header().Del("Content-Encoding")
	w.Header()["Allow"] = answer["Allow"]
	http.Error(w, http.StatusText(http.StatusMethodNotAllowed), http.StatusMethodNotAllowed)
	w.replaced = true
	return true
}

// headerOnly is a ResponseWriter that keeps nothing else.
type headerOnly http.Header

func (h headerOnly) Header() http.Header       { return http.Header(h) }
func (headerOnly) Write(p []byte) (int, error) { return len(p), nil }
func (headerOnly) WriteHeader(int)             {}
