package httpserver

import (
	"cmp"
	"errors"
	"fmt"
	"net/http"
	"path/filepath"
	"runtime"
	"slices"
	"strings"

	"github.com/keelson/keelson/modules/overload"
)

type routeKind uint8

const (
	ordinary routeKind = iota
	fallback
	probe
)

// route is one registration.
type route struct {
	kind    routeKind
	pattern string
	label   string // the pattern without its method
	handler http.Handler
	origin  string // the file and line that added it

	admission *overload.Route
}

func (rt *route) String() string {
	switch rt.kind {
	case fallback:
		return fmt.Sprintf("the fallback (%s)", rt.origin)
	case probe:
		return fmt.Sprintf("the probe %q (%s)", rt.pattern, rt.origin)
	}
	return fmt.Sprintf("route %q (%s)", rt.pattern, rt.origin)
}

// ServeHTTP notes the route here, where no middleware's copy of the request hides it.
func (rt *route) ServeHTTP(w http.ResponseWriter, r *http.Request) {
	if x := exchangeOf(r.Context()); x != nil {
		x.reached.Store(rt)
	}
	defer removeUploads(r)
	rt.handler.ServeHTTP(w, r)
}

// removeUploads does for a copy of a request what net/http does for the original.
func removeUploads(r *http.Request) {
	if r.MultipartForm != nil {
		_ = r.MultipartForm.RemoveAll() // the handler may have moved them
	}
}

// caller returns the place from which its caller was called.
func caller() string {
	_, file, line, _ := runtime.Caller(2)
	return fmt.Sprintf("%s/%s:%d", filepath.Base(filepath.Dir(file)), filepath.Base(file), line)
}

func withoutMethod(pattern string) string {
	if i := strings.IndexAny(pattern, " \t"); i >= 0 && !strings.Contains(pattern[:i], "/") {
		return strings.TrimLeft(pattern[i:], " \t")
	}
	return pattern
}

// table is routes that are known not to conflict. Its zero value is empty.
type table struct {
	all     []*route
	mux     http.ServeMux     // only to find conflicts
	byLabel map[string]*route // the first of each
}

func (t *table) add(routes []*route) error {
	slices.SortFunc(routes, func(a, b *route) int { return cmp.Compare(a.pattern, b.pattern) })
	if t.byLabel == nil {
		t.byLabel = map[string]*route{}
	}
	for _, rt := range routes {
		if f, isFunc := rt.handler.(http.HandlerFunc); rt.handler == nil || isFunc && f == nil {
			return errors.New("the handler is nil")
		}
		rt.label = withoutMethod(rt.pattern)
		// A probe answers every method, before the mux is asked.
		if other := t.byLabel[rt.label]; other != nil && (rt.kind == probe || other.kind == probe) {
			return fmt.Errorf("%v conflicts with %v", rt, other)
		}
	}
	for _, rt := range routes {
		if rt.kind != probe {
			if err := register(&t.mux, rt); err != nil {
				return t.explain(rt, err)
			}
		}
		t.all, t.byLabel[rt.label] = append(t.all, rt), cmp.Or(t.byLabel[rt.label], rt)
	}
	return nil
}

// explain finds the other side of a refusal, which ServeMux knows only by our own line.
func (t *table) explain(rt *route, refusal error) error {
	if register(http.NewServeMux(), rt) != nil {
		return refusal
	}
	for _, other := range t.all {
		if pair := http.NewServeMux(); other.kind != probe && register(pair, other) == nil && register(pair, rt) != nil {
			_, why, _ := strings.Cut(refusal.Error(), "\n")
			return fmt.Errorf("%v conflicts with %v: %s", rt, other, strings.Join(strings.Fields(why), " "))
		}
	}
	return refusal
}

func register(mux *http.ServeMux, rt *route) (err error) {
	defer func() {
		if refusal := recover(); refusal != nil {
			err = fmt.Errorf("%v", refusal)
		}
	}()
	mux.Handle(rt.pattern, rt)
	return nil
}
