package ops

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"net/http"
	"slices"
	"strings"
	"time"

	"go.uber.org/zap"

	"github.com/keelson/keelson/lifecycle"
	"github.com/keelson/keelson/probes"
)

// progressInterval is the least time between two lines of progress.
const progressInterval = 200 * time.Millisecond

// controlLine is one line of the reply to a control. Lines of progress may come first. The
// last line is the answer or the error.
type controlLine struct {
	*probes.Answer
	Progress string `json:"progress,omitzero"`
	Error    string `json:"error,omitzero"`
}

func (s *Server) listControls(w http.ResponseWriter, _ *http.Request) {
	reply(w, http.StatusOK, s.controller.Probes().Controls())
}

func findControl(all []probes.Control, name string) (probes.Control, error) {
	i := slices.IndexFunc(all, func(c probes.Control) bool { return c.Name == name })
	if i < 0 {
		return probes.Control{}, fmt.Errorf("control %q: %w", name, lifecycle.ErrNotFound)
	}
	return all[i], nil
}

// runControl serves POST /controls/{name}, whose form has the control's arguments.
func (s *Server) runControl(w http.ResponseWriter, req *http.Request) {
	control, err := findControl(s.controller.Probes().Controls(), req.PathValue("name"))
	var args []string
	if err == nil {
		args, err = readArguments(control, req)
	}
	if err != nil {
		refuse(w, failureCode(err), err.Error())
		return
	}

	out := &controlReply{w: w}
	var answer probes.Answer
	err = s.perform(w, req, control.Name, args, func(ctx context.Context) (err error) {
		answer, err = control.Run(ctx, probes.Call{Args: args, Progress: out.progress})
		return err
	})
	if err != nil {
		out.write(failureCode(err), controlLine{Error: fmt.Sprint(err)})
		return
	}
	out.write(http.StatusOK, controlLine{Answer: &answer})
}

// perform does the work of a control, and logs who asked for it and whether it failed.
func (s *Server) perform(w http.ResponseWriter, req *http.Request, name string, args []string, work func(context.Context) error) (err error) {
	fields := []zap.Field{zap.String("control", name), zap.Strings("args", args)}
	s.audit(req, "an operator used a control", fields...)
	s.withoutWriteTimeout(w, func() {
		err = <-lifecycle.Go(func() error { return work(req.Context()) })
	})
	if err != nil {
		s.audit(req, "the operator's control did not complete", append(fields, zap.Error(err))...)
	}
	return err
}

// readArguments refuses a field that the control does not have, so that a mistyped
// optional argument is not taken as left out.
func readArguments(control probes.Control, req *http.Request) ([]string, error) {
	if err := req.ParseForm(); err != nil {
		return nil, fmt.Errorf("%w: %w", probes.ErrBadArgument, err)
	}
	if req.ContentLength != 0 && len(req.PostForm) == 0 {
		return nil, fmt.Errorf("%w: send the arguments as application/x-www-form-urlencoded", probes.ErrBadArgument)
	}
	args := make([]string, len(control.Params))
	for name, values := range req.Form {
		i := slices.IndexFunc(control.Params, func(p probes.Param) bool { return p.Name == name })
		if i < 0 || len(values) > 1 {
			return nil, fmt.Errorf("%w: %q is unknown or repeated; the usage is: %s", probes.ErrBadArgument, name, usage(control))
		}
		args[i] = values[0]
	}
	for i, p := range control.Params {
		switch {
		case args[i] == "" && !p.Optional:
			return nil, fmt.Errorf("%w: %s is missing; the usage is: %s", probes.ErrBadArgument, p.Name, usage(control))
		case args[i] != "" && p.Choices != nil && !slices.Contains(p.Choices, args[i]):
			return nil, fmt.Errorf("%w: %s must be one of %s, not %q", probes.ErrBadArgument, p.Name, strings.Join(p.Choices, ", "), args[i])
		}
	}
	return args, nil
}

// usage returns text such as "drop SUBSCRIPTION [SEQUENCE]".
func usage(control probes.Control) string {
	words := []string{control.Name}
	for _, p := range control.Params {
		word := strings.ToUpper(p.Name)
		if p.Optional {
			word = "[" + word + "]"
		}
		words = append(words, word)
	}
	return strings.Join(words, " ")
}

func failureCode(err error) int {
	switch {
	case errors.Is(err, probes.ErrBadArgument):
		return http.StatusBadRequest
	case errors.Is(err, lifecycle.ErrNotFound):
		return http.StatusNotFound
	case errors.Is(err, errors.ErrUnsupported):
		return http.StatusConflict
	case errors.Is(err, lifecycle.ErrStopped), errors.Is(err, lifecycle.ErrUnavailable):
		return http.StatusServiceUnavailable
	}
	return http.StatusInternalServerError
}

// controlReply writes the lines of a reply. The first one decides the status code.
type controlReply struct {
	w        http.ResponseWriter
	lastLine time.Time
}

func (r *controlReply) progress(message string) {
	if time.Since(r.lastLine) >= progressInterval {
		r.write(http.StatusOK, controlLine{Progress: message})
		_ = http.NewResponseController(r.w).Flush() // a client that left needs no progress
	}
}

func (r *controlReply) write(code int, line controlLine) {
	if r.lastLine.IsZero() {
		reply(r.w, code, line)
	} else {
		_ = json.NewEncoder(r.w).Encode(line) // a client that left needs no answer
	}
	r.lastLine = time.Now()
}
