package cases

import (
	"context"
	"os"
)

type fixed struct{}

func (fixed) Run(ctx context.Context, _ func()) error { // want `never calls ready`
	file, err := os.Open("state")
	if err != nil {
		return err
	}
	<-ctx.Done()
	return file.Close()
}
