package cases

import (
	"context"
	"os"

	"github.com/keelson/keelson/lifecycle"
)

func inATest(c *lifecycle.Controller, began chan struct{}, file *os.File) {
	c.Register("signals", lifecycle.Worker(func(context.Context) error {
		close(began)
		return file.Close() // want `the file file`
	}))
	c.Register("does not excuse the program", newStoredHTTP(), lifecycle.NoRestart())
}
