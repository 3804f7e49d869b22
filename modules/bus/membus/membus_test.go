package membus_test

import (
	"testing"

	"go.uber.org/fx"

	"github.com/keelson/keelson/modules/bus/bustest"
	"github.com/keelson/keelson/modules/bus/membus"
)

func TestConformance(t *testing.T) {
	bustest.Run(t, bustest.Target{Start: func(*testing.T) fx.Option { return membus.Module }})
}
