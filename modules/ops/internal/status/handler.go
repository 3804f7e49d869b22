package status

import (
	"bytes"
	"crypto/sha256"
	_ "embed" // the page's files
	"encoding/base64"
	"fmt"
	"html/template"
	"net/http"
	"sync"

	"github.com/munnerz/goautoneg"

	"github.com/keelson/keelson/lifecycle"
	"github.com/keelson/keelson/probes"
)

var (
	//go:embed page/status.html
	pageHTML string
	//go:embed page/status.css
	pageCSS string
	//go:embed page/status.js
	statusJS string
	//go:embed page/controls.js
	controlsJS string

	pageJS = statusJS + controlsJS
)

type handler struct {
	controller *lifecycle.Controller
	program    Program
	hasToken   func() bool
	page       func() *template.Template // parsed on first use, to keep it out of the start
}

// Handler serves the status of c: the page to a client that prefers HTML, and otherwise JSON.
// The controls are listed while hasToken reports that they can be used.
func Handler(c *lifecycle.Controller, program Program, hasToken func() bool) http.Handler {
	return &handler{c, program, hasToken, sync.OnceValue(func() *template.Template {
		return template.Must(template.New("status").Funcs(template.FuncMap{
			"css":   func() template.CSS { return template.CSS(pageCSS) },
			"js":    func() template.JS { return template.JS(pageJS) },
			"count": count,
			"mark":  mark,
		}).Parse(pageHTML))
	})}
}

func (h *handler) ServeHTTP(w http.ResponseWriter, req *http.Request) {
	header := w.Header()
	header.Set("Cache-Control", "no-store")
	header.Set("X-Content-Type-Options", "nosniff")
	header.Set("Vary", "Accept")
	header.Set("Content-Type", "application/json")

	query := req.URL.Query()
	sel := newSelection(query.Get("q"), query.Has("all"))
	controls := []probes.Control{}
	if h.hasToken() {
		controls = h.controller.Probes().Controls()
	}
	body, err := encode(h.controller, h.program, controls, sel.filter)
	if err == nil && goautoneg.Negotiate(req.Header.Get("Accept"), []string{"application/json", "text/html"}) == "text/html" {
		body, err = h.render(body, sel)
		header.Set("Content-Type", "text/html; charset=utf-8")
		header.Set("Content-Security-Policy", fmt.Sprintf(
			"default-src 'none'; style-src %s; script-src %s; connect-src 'self'; img-src data:; form-action 'self'; base-uri 'none'",
			digest(pageCSS), digest(pageJS)))
	}
	if err != nil {
		http.Error(w, err.Error(), http.StatusInternalServerError)
		return
	}
	_, _ = w.Write(append(body, '\n')) // a client that left needs no answer
}

func (h *handler) render(encoded []byte, sel selection) ([]byte, error) {
	doc, err := decode(encoded)
	if err != nil {
		return nil, err
	}
	var page bytes.Buffer
	err = h.page().Execute(&page, newView(doc, sel))
	return page.Bytes(), err
}

func digest(source string) string {
	sum := sha256.Sum256([]byte(source))
	return "'sha256-" + base64.StdEncoding.EncodeToString(sum[:]) + "'"
}
