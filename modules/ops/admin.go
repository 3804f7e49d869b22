package ops

import (
	"crypto/sha256"
	"crypto/subtle"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"net/http"
	"strings"
	"sync"
	"time"

	"go.uber.org/zap"
	"go.uber.org/zap/zapcore"

	"github.com/keelson/keelson/kernel/config"
	"github.com/keelson/keelson/lifecycle"
)

// admin holds the routes that change something.
type admin struct {
	controller   *lifecycle.Controller
	log          *zap.Logger
	writeTimeout time.Duration

	mu    sync.Mutex // orders changes of level
	level *zap.AtomicLevel
}

// routes returns none without a token.
func (a *admin) routes(token config.Secret) map[string]http.Handler {
	if token == "" {
		return nil
	}
	want := sha256.Sum256([]byte(token)) // comparing digests hides the length too
	guard := func(next http.HandlerFunc) http.Handler {
		return http.HandlerFunc(func(w http.ResponseWriter, req *http.Request) {
			scheme, given, _ := strings.Cut(req.Header.Get("Authorization"), " ")
			got := sha256.Sum256([]byte(given))
			if subtle.ConstantTimeCompare(got[:], want[:]) != 1 || !strings.EqualFold(scheme, "Bearer") {
				a.record("refused a request without the admin token", zap.String("route", req.Pattern), zap.String("remote", req.RemoteAddr))
				w.Header().Set("WWW-Authenticate", `Bearer realm="ops"`)
				refuse(w, http.StatusUnauthorized, "send ops.admin-token as a bearer token")
				return
			}
			next(w, req)
		})
	}
	routes := map[string]http.Handler{"POST /services/{name}/restart": guard(a.restart)}
	if a.level != nil {
		routes["GET /log/level"], routes["PUT /log/level"] = guard(a.showLevel), guard(a.setLevel)
	}
	return routes
}

func (a *admin) restart(w http.ResponseWriter, req *http.Request) {
	name := req.PathValue("name")
	service, remote := zap.String("service", name), zap.String("remote", req.RemoteAddr)
	a.record("an operator asked for a restart", service, remote)

	// A restart may outlast the write timeout, which then applies to the answer alone.
	deadline := http.NewResponseController(w).SetWriteDeadline
	_ = deadline(time.Time{}) // a writer without deadlines has none to outlast
	before := a.find(name)
	err := a.controller.Restart(req.Context(), name)
	_ = deadline(time.Now().Add(a.writeTimeout))

	if err != nil {
		a.record("the operator's restart did not complete", service, remote, zap.Error(err))
		refuse(w, restartFailure(err), err.Error())
		return
	}
	code := http.StatusOK
	after := a.find(name)
	if after.Generation == before.Generation {
		code = http.StatusAccepted // this very server, whose next generation waits for this answer
	}
	reply(w, code, map[string]any{"service": name, "state": after.State, "generation": after.Generation})
}

func (a *admin) find(name string) lifecycle.ServiceStatus {
	for _, s := range a.controller.Status().Services {
		if s.Name == name {
			return s
		}
	}
	return lifecycle.ServiceStatus{}
}

func restartFailure(err error) int {
	switch {
	case errors.Is(err, lifecycle.ErrNotFound):
		return http.StatusNotFound
	case errors.Is(err, errors.ErrUnsupported):
		return http.StatusConflict
	case errors.Is(err, lifecycle.ErrStopped):
		return http.StatusServiceUnavailable
	}
	return http.StatusInternalServerError
}

func (a *admin) showLevel(w http.ResponseWriter, _ *http.Request) {
	reply(w, http.StatusOK, map[string]any{"level": a.log.Level()})
}

func (a *admin) setLevel(w http.ResponseWriter, req *http.Request) {
	body, readErr := io.ReadAll(io.LimitReader(req.Body, 32))
	name := strings.TrimSpace(string(body))
	level, err := zapcore.ParseLevel(name)
	if readErr != nil || err != nil || name == "" || level > zapcore.ErrorLevel {
		refuse(w, http.StatusBadRequest, fmt.Sprintf("the body must be debug, info, warn or error, not %q", name))
		return
	}
	if !a.change(level, req.RemoteAddr) {
		refuse(w, http.StatusConflict, "the program's own logger does not follow kernel.LogLevel")
		return
	}
	a.showLevel(w, req)
}

// change sets the level, unless the logger turns out not to follow it.
func (a *admin) change(level zapcore.Level, remote string) bool {
	a.mu.Lock()
	defer a.mu.Unlock()
	old := a.level.Level()
	a.level.SetLevel(level)
	if a.log.Level() != level {
		a.level.SetLevel(old)
		return false
	}
	a.record("an operator set the log level", zap.Stringer("from", old), zap.Stringer("to", level), zap.String("remote", remote))
	return true
}

// record logs a warning, or an error if the log level would hide that.
func (a *admin) record(message string, fields ...zap.Field) {
	level := zapcore.WarnLevel
	if !a.log.Core().Enabled(level) {
		level = zapcore.ErrorLevel
	}
	a.log.Log(level, message, fields...)
}

func reply(w http.ResponseWriter, code int, body map[string]any) {
	w.Header().Set("Content-Type", "application/json")
	w.Header().Set("Cache-Control", "no-store")
	w.WriteHeader(code)
	_ = json.NewEncoder(w).Encode(body) // a client that left needs no answer
}

func refuse(w http.ResponseWriter, code int, why string) {
	reply(w, code, map[string]any{"error": why})
}
