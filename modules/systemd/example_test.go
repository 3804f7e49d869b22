package systemd_test

import (
	"log"

	"github.com/keelson/keelson/kernel"
	"github.com/keelson/keelson/lifecycle"
	"github.com/keelson/keelson/modules/systemd"
)

func Example() {
	kernel.Main("orders", systemd.Module /* , the program's other modules */)
}

func ExampleNew() {
	cfg, err := systemd.ConfigFromEnvironment()
	if err != nil {
		log.Fatal(err)
	}
	c := lifecycle.NewController()
	if err := c.Register("systemd", systemd.New(cfg, c.Probes(), nil)); err != nil {
		log.Fatal(err)
	}
}
