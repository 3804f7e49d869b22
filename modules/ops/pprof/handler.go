package pprof

import (
	"net/http"
	"net/http/pprof"
	"os"
)

// Prefix is the pattern at which to mount [Handler].
const Prefix = "/debug/pprof/"

// Handler serves what net/http/pprof does. A profile may take longer than the server's
// write timeout. cmdline gives the executable's name without its arguments, since any
// flag may hold a secret.
func Handler() http.Handler {
	mux := http.NewServeMux()
	mux.HandleFunc(Prefix, pprof.Index)
	mux.HandleFunc(Prefix+"profile", pprof.Profile)
	mux.HandleFunc(Prefix+"symbol", pprof.Symbol)
	mux.HandleFunc(Prefix+"trace", pprof.Trace)
	mux.HandleFunc(Prefix+"cmdline", func(w http.ResponseWriter, _ *http.Request) {
		w.Header().Set("Content-Type", "text/plain; charset=utf-8")
		_, _ = w.Write([]byte(os.Args[0])) // a client that left needs no answer
	})
	return mux
}
