package ops_test

import (
	"io"
	"net/http"
	"strings"
	"testing"

	"github.com/prometheus/client_golang/prometheus"
	"github.com/prometheus/client_golang/prometheus/collectors"
	"github.com/prometheus/client_golang/prometheus/promauto"
	"go.uber.org/fx"
	"go.uber.org/zap"
	"go.uber.org/zap/zaptest/observer"

	"github.com/keelson/keelson/kernel"
	"github.com/keelson/keelson/kernel/kerneltest"
	"github.com/keelson/keelson/modules/ops"
)

func TestOpsJoinsAProgramThatHasItsOwnRegistry(t *testing.T) {
	newRegistry := func() *prometheus.Registry {
		registry := prometheus.NewRegistry()
		registry.MustRegister(collectors.NewGoCollector())
		return registry
	}
	for name, c := range map[string]struct{ own, module fx.Option }{
		"ModuleOnRegistry":   {fx.Provide(newRegistry), ops.ModuleOnRegistry},
		"ModuleOnRegisterer": {fx.Provide(fx.Annotate(newRegistry, fx.As(new(prometheus.Registerer)))), ops.ModuleOnRegisterer},
	} {
		t.Run(name, func(t *testing.T) {
			for _, opts := range []fx.Option{fx.Options(c.own, ops.Module), fx.Options(ops.Module, fx.Module("framework", c.own))} {
				if err := fx.New(fx.NopLogger, kernel.Module, opts).Err(); err == nil || !strings.Contains(err.Error(), name+" ") {
					t.Errorf("the error does not name %s: %v", name, err)
				}
			}

			warnings, logs := observer.New(zap.WarnLevel)
			app := kerneltest.Start(t, c.own, c.module, fx.Supply(zap.New(warnings)), fx.Invoke(func(r prometheus.Registerer) {
				promauto.With(r).NewCounter(prometheus.CounterOpts{Name: "own_total", Help: "The program's."})
			}))
			resp, err := (&http.Client{Transport: &http.Transport{DisableKeepAlives: true}}).Get(app.URL("ops") + "/metrics")
			must(t, err)
			defer resp.Body.Close()
			body, err := io.ReadAll(resp.Body)
			must(t, err)
			for _, want := range []string{"own_total 0", "keelson_ready 1", "go_goroutines"} {
				if !strings.Contains(string(body), want) {
					t.Errorf("no %q in the metrics", want)
				}
			}
			if logs.Len() > 0 {
				t.Errorf("it warned: %v", logs.All())
			}
		})
	}
}
