// Package systemd keeps systemd informed of a program's health, for a unit with
// Type=notify or Type=notify-reload. It reads the same registry as the HTTP probes, so the two cannot disagree.
package systemd

import (
	"go.uber.org/fx"

	"github.com/keelson/keelson/kernel"
	"github.com/keelson/keelson/probes"
)

// Module runs a [*Notifier] as the service "systemd". Outside systemd it adds no service
// and does nothing.
var Module = fx.Module("systemd",
	kernel.Once("systemd.Module"),
	kernel.Service("systemd", newNotifier),
)

func newNotifier(health *probes.Registry, reloader *kernel.Reloader, log kernel.Logger) (*Notifier, error) {
	cfg, err := ConfigFromEnvironment()
	if err != nil {
		return nil, err
	}
	if cfg.Socket == "" {
		return nil, kernel.ErrDisabled
	}
	n := New(cfg, health, log.Logger)
	n.reloader = reloader
	return n, nil
}
