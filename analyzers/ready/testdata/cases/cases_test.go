package cases

import (
	"context"

	"github.com/keelson/keelson/lifecycle"
)

var inATest = []lifecycle.Func{
	func(ctx context.Context, _ func()) error { <-ctx.Done(); return nil },
	func(ctx context.Context, ready func()) error { <-ctx.Done(); return nil }, // want `never calls ready`
}
