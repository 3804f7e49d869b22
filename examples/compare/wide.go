package main

import (
	"context"
	"fmt"
	"io"
	"net/http"
	"slices"

	"go.uber.org/fx"

	"github.com/keelson/keelson/kernel"
	"github.com/keelson/keelson/lifecycle"
	"github.com/keelson/keelson/modules/httpserver"
	"github.com/keelson/keelson/modules/ops"
)

// These rows have no peer. Each does one job at two sizes, to show how its cost grows.

const wideGroup = 9

// growth compares the work at ten times n with the work at n.
func growth(name string, n int, run func(m *meter, n int)) row {
	return row{group: wideGroup, name: fmt.Sprintf(name, 10*n), contenders: []contender{
		{keelson, func(m *meter) { run(m, 10*n) }},
		{fmt.Sprint("with ", n, ":"), func(m *meter) { run(m, n) }},
	}}
}

func init() {
	for _, path := range []string{"/status", "/metrics"} {
		add(growth("`"+path+"` with %d children", 10_000, func(m *meter, n int) {
			var c *lifecycle.Controller
			s, child := lifecycle.NewSupervisor(), &idler{}
			app := fx.New(quiet, ops.Module, kernel.Set("ops.listen", "127.0.0.1:0"), fx.Populate(&c),
				kernel.Service("children", func() lifecycle.Service { return s }))
			check(app.Start(context.Background()))
			child.running.Add(n)
			check(s.Sync(context.Background(), numbered("", n), func(string) lifecycle.Service { return child }))
			child.running.Wait()
			services := c.Status().Services
			address := services[slices.IndexFunc(services, func(s lifecycle.ServiceStatus) bool { return s.Name == "ops" })].Address
			m.loop(1, 100, func(int) { fetch("http://" + address + path) })
			check(app.Stop(context.Background()))
		}))
	}

	wholeLife := func(each func(name string) fx.Option, base ...fx.Option) func(*meter, int) {
		return func(m *meter, n int) {
			m.time(n, func() {
				opts := append([]fx.Option{quiet}, base...)
				for _, name := range numbered("n", n) {
					opts = append(opts, each(name))
				}
				app := fx.New(opts...)
				check(app.Start(context.Background()))
				check(app.Stop(context.Background()))
			})
		}
	}
	add(growth("Build, start and stop %d services, each", 100, wholeLife(func(name string) fx.Option {
		return kernel.Service(name, func() lifecycle.Service { return lifecycle.Hooks(nil, nil) })
	})), growth("Build, start and stop %d routes, each", 100, wholeLife(func(name string) fx.Option {
		return httpserver.Route("GET /"+name, http.NotFoundHandler)
	}, httpserver.Module, kernel.Set("http.listen", "127.0.0.1:0"))))
}

func fetch(url string) {
	resp, err := http.Get(url)
	check(err)
	defer resp.Body.Close()
	must(io.Copy(io.Discard, resp.Body))
	if resp.StatusCode != http.StatusOK {
		panic(url + ": " + resp.Status)
	}
}
