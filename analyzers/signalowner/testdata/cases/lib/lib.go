package lib

import (
	"os"

	"go.uber.org/fx"
)

func Must(err error) {
	if err != nil {
		os.Exit(1)
	}
}

// Plain belongs to a program without Keelson, for all that can be seen.
func Plain(lc fx.Lifecycle) { lc.Append(fx.StartHook(func() { Must(nil) })) }
