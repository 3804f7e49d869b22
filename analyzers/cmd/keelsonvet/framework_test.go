package main

import (
	"path/filepath"
	"testing"
)

// frameworks has a vendored module, so that its packages are analyzed as libraries.
// Each function is shaped like the one that starts some web framework.
var frameworks = map[string]string{
	"go.mod": "module shop\n\ngo 1.26\n\nrequire (\n\texample.com/web v1.0.0\n\tgo.uber.org/fx v1.0.0\n)\n",
	"vendor/modules.txt": "# example.com/web v1.0.0\n## explicit; go 1.26\nexample.com/web\nexample.com/web/engine\n" +
		"# go.uber.org/fx v1.0.0\n## explicit; go 1.26\ngo.uber.org/fx\n",
	"vendor/go.uber.org/fx/fx.go": `package fx

type Shutdowner interface{ Shutdown() error }

func StartHook(func()) {}
`,
	"vendor/example.com/web/engine/engine.go": `package engine

import (
	"log"
	"net"
)

func next(ln net.Listener) (net.Conn, error) { return ln.Accept() }

func Pump(ln net.Listener) error {
	for {
		conn, err := next(ln)
		if err != nil {
			log.Print(err)
			return err
		}
		go conn.Close()
	}
}
`,
	"vendor/example.com/web/web.go": `package web

import (
	"log"
	"net"
	"net/http"

	"example.com/web/engine"
	"go.uber.org/fx"
)

func Logging() (err error) {
	defer func() { log.Print(err) }()
	err = http.ListenAndServe("", nil)
	return err
}

func OwnEngine(ln net.Listener) error { return engine.Pump(ln) }

func Waiting(ln net.Listener) error {
	ended := make(chan error)
	go func() { ended <- engine.Pump(ln) }()
	return <-ended
}

func Background(ln net.Listener) { go engine.Pump(ln) }

func StopAfter(app fx.Shutdowner, serve func() error) error {
	defer app.Shutdown()
	return serve()
}
`,
	"shop.go": `package shop

import (
	"net"

	"example.com/web"
	"go.uber.org/fx"
)

func Register(ln net.Listener, app fx.Shutdowner) {
	fx.StartHook(func() {
		go web.Logging()
		go web.OwnEngine(ln)
		go web.Waiting(ln)
		web.OwnEngine(ln)
		web.Background(ln)
		go web.StopAfter(app, web.Logging)
	})
}
`,
}

func TestAFrameworkIsRecognizedByWhatItDoes(t *testing.T) {
	dir := t.TempDir()
	for name, source := range frameworks {
		writeFile(t, filepath.Join(dir, name), source)
	}
	_, text := run(t, dir, exitFindings, binary, ".")
	match(t, text, `^shop.go:12:.* ListenAndServe \(in web.Logging\) .*\(lostserve\)
shop.go:13:.* an accept loop \(in web.OwnEngine\) .*\(lostserve\)
shop.go:14:.* a server \(in web.Waiting\) .*\(lostserve\)
shop.go:15:.* an accept loop \(in web.OwnEngine\) .*\(blockinghook\)
$`)
}
