package ops

import (
	"context"
	"errors"
	"fmt"
	"io"
	"net/http"
	"strings"
	"sync"

	"go.uber.org/zap"
	"go.uber.org/zap/zapcore"

	"github.com/keelson/keelson/probes"
)

const logLevelControl = "log-level"

// logLevel lets an operator read and set the level of the program's logger.
type logLevel struct {
	log *zap.Logger

	mu    sync.Mutex // orders changes of level
	level *zap.AtomicLevel
}

// set changes the level, unless the logger turns out not to follow it.
func (l *logLevel) set(name string) error {
	level, err := zapcore.ParseLevel(name)
	if err != nil || name == "" || level > zapcore.ErrorLevel {
		return fmt.Errorf("%w: the level must be debug, info, warn or error, not %q", probes.ErrBadArgument, name)
	}
	l.mu.Lock()
	defer l.mu.Unlock()
	old := l.level.Level()
	l.level.SetLevel(level)
	if l.log.Level() != level {
		l.level.SetLevel(old)
		return fmt.Errorf("%w: the program's own logger does not follow kernel.LogLevel", errors.ErrUnsupported)
	}
	return nil
}

func (l *logLevel) control() probes.Control {
	return probes.Control{
		Name: logLevelControl, Label: "Log level", Help: "show the log level, or set it",
		Params: []probes.Param{{Name: "level", Optional: true, Choices: []string{"debug", "info", "warn", "error"}}},
		Run: func(_ context.Context, call probes.Call) (probes.Answer, error) {
			var err error
			if call.Args[0] != "" {
				err = l.set(call.Args[0])
			}
			return probes.Answer{Message: "the log level is " + l.log.Level().String()}, err
		},
	}
}

// showLevel serves GET /log/level.
func (s *Server) showLevel(w http.ResponseWriter, _ *http.Request) {
	reply(w, http.StatusOK, map[string]any{"level": s.log.Level()})
}

// setLevel serves PUT /log/level.
func (s *Server) setLevel(w http.ResponseWriter, req *http.Request) {
	body, err := io.ReadAll(io.LimitReader(req.Body, 32))
	if err != nil {
		refuse(w, http.StatusBadRequest, err.Error())
		return
	}
	name := strings.TrimSpace(string(body))
	err = s.perform(w, req, logLevelControl, []string{name}, func(context.Context) error { return s.level.set(name) })
	if err != nil {
		refuse(w, failureCode(err), err.Error())
		return
	}
	s.showLevel(w, req)
}
