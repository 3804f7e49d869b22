package ops

import (
	"bytes"
	"crypto/sha256"
	_ "embed" // the page's three files
	"encoding/base64"
	"fmt"
	"html/template"
	"net/http"
	"sync"

	"github.com/dustin/go-humanize"
	"github.com/munnerz/goautoneg"

	"github.com/keelson/keelson/lifecycle"
)

var (
	//go:embed page/status.html
	pageHTML string
	//go:embed page/status.css
	pageCSS string
	//go:embed page/status.js
	pageJS string
)

// statusHandler serves the status document, or the page to a client that prefers HTML.
type statusHandler struct {
	controller *lifecycle.Controller
	program    string
	page       func() *template.Template // parsed on first use, to keep it out of the start
}

func newStatusHandler(c *lifecycle.Controller, program string) *statusHandler {
	return &statusHandler{c, program, sync.OnceValue(func() *template.Template {
		return template.Must(template.New("status").Funcs(template.FuncMap{
			"css":     func() template.CSS { return template.CSS(pageCSS) },
			"js":      func() template.JS { return template.JS(pageJS) },
			"count":   count[int],
			"count64": humanize.Comma,
		}).Parse(pageHTML))
	})}
}

func (h *statusHandler) ServeHTTP(w http.ResponseWriter, req *http.Request) {
	header := w.Header()
	header.Set("Cache-Control", "no-store")
	header.Set("X-Content-Type-Options", "nosniff")
	header.Set("Vary", "Accept")
	header.Set("Content-Type", "application/json")

	body, err := describe(h.controller, h.program)
	if err == nil && goautoneg.Negotiate(req.Header.Get("Accept"), []string{"application/json", "text/html"}) == "text/html" {
		query := req.URL.Query()
		body, err = h.render(body, selection{Query: query.Get("q"), All: query.Has("all")})
		header.Set("Content-Type", "text/html; charset=utf-8")
		header.Set("Content-Security-Policy", fmt.Sprintf(
			"default-src 'none'; style-src %s; script-src %s; connect-src 'self'; img-src data:; form-action 'self'; base-uri 'none'",
			digest(pageCSS), digest(pageJS)))
	}
	if err != nil {
		refuse(w, http.StatusInternalServerError, err.Error())
		return
	}
	_, _ = w.Write(append(body, '\n')) // a client that left needs no answer
}

func (h *statusHandler) render(encoded []byte, sel selection) ([]byte, error) {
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
