package ops

import (
	"crypto/sha256"
	"crypto/subtle"
	"encoding/json"
	"net/http"
	"strings"
	"time"

	"go.uber.org/zap"
	"go.uber.org/zap/zapcore"
)

// requireToken passes on only the requests that carry the admin token. While there is no
// token, the route does not exist.
//
// The token travels in a header that a browser never adds by itself, so a page of another
// site cannot use these routes.
func (s *Server) requireToken(next http.Handler) http.Handler {
	return http.HandlerFunc(func(w http.ResponseWriter, req *http.Request) {
		token := s.config.Current().AdminToken
		if token == "" {
			refuse(w, http.StatusNotFound, "this route exists only when ops.admin-token is set")
			return
		}
		scheme, given, _ := strings.Cut(req.Header.Get("Authorization"), " ")
		got, want := sha256.Sum256([]byte(given)), sha256.Sum256([]byte(token)) // comparing digests hides the length too
		if subtle.ConstantTimeCompare(got[:], want[:]) != 1 || !strings.EqualFold(scheme, "Bearer") {
			s.audit(req, "refused a request without the admin token", zap.String("route", req.Pattern))
			w.Header().Set("WWW-Authenticate", `Bearer realm="ops"`)
			refuse(w, http.StatusUnauthorized, "send ops.admin-token as a bearer token")
			return
		}
		next.ServeHTTP(w, req)
	})
}

func (s *Server) hasToken() bool { return s.config.Current().AdminToken != "" }

// audit logs what an operator did as a warning, or as an error if the log level would hide a warning.
func (s *Server) audit(req *http.Request, message string, fields ...zap.Field) {
	level := zapcore.WarnLevel
	if !s.log.Core().Enabled(level) {
		level = zapcore.ErrorLevel
	}
	s.log.Log(level, message, append(fields, zap.String("remote", req.RemoteAddr))...)
}

// withoutWriteTimeout runs work that may take longer than ops.write-timeout, which then
// applies only to writing the answer.
func (s *Server) withoutWriteTimeout(w http.ResponseWriter, work func()) {
	deadline := http.NewResponseController(w).SetWriteDeadline
	_ = deadline(time.Time{}) // fails only for a writer that has no deadlines
	work()
	_ = deadline(time.Now().Add(s.config.Current().WriteTimeout))
}

func reply(w http.ResponseWriter, code int, body any) {
	w.Header().Set("Content-Type", "application/json")
	w.Header().Set("Cache-Control", "no-store")
	w.Header().Set("X-Content-Type-Options", "nosniff") // a browser that guesses the type holds back the first lines
	w.WriteHeader(code)
	_ = json.NewEncoder(w).Encode(body) // a client that left needs no answer
}

func refuse(w http.ResponseWriter, code int, why string) {
	reply(w, code, controlLine{Error: why})
}
