package pprof_test

import (
	"github.com/keelson/keelson/kernel"
	"github.com/keelson/keelson/modules/ops"
	"github.com/keelson/keelson/modules/ops/pprof"
)

// Profiles are served once the program is run with --ops.pprof.
func Example() {
	kernel.Main("orders", ops.Module, pprof.Module)
}
