package main

import (
	"errors"
	"net/http"

	"github.com/keelson/keelson/examples/directory/index"
)

func newEntriesHandler(entries *index.Index) http.Handler {
	return http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		value, err := entries.Get(r.PathValue("key"))
		switch {
		case errors.Is(err, index.ErrNotFound):
			http.Error(w, err.Error(), http.StatusNotFound)
		case err != nil:
			w.Header().Set("Retry-After", "1")
			http.Error(w, err.Error(), http.StatusServiceUnavailable)
		default:
			// Whatever the value looks like, no browser may take it for a page.
			w.Header().Set("Content-Type", "text/plain; charset=utf-8")
			w.Header().Set("X-Content-Type-Options", "nosniff")
			_, _ = w.Write(value) // a client that left needs no answer
		}
	})
}
