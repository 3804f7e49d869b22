package membus_test

import (
	"context"
	"errors"
	"fmt"
	"log"

	"github.com/keelson/keelson/lifecycle"
	"github.com/keelson/keelson/modules/bus"
	"github.com/keelson/keelson/modules/bus/membus"
)

// A bus on a bare controller, with no fx.
func ExampleNew() {
	ctx := context.Background()
	c := lifecycle.NewController(lifecycle.WithLogger(nil))
	b, err := bus.New(membus.New(membus.Config{}), bus.Settings{})
	if err != nil {
		log.Fatal(err)
	}
	double := bus.ReplyJSON(func(_ context.Context, n int) (int, error) { return 2 * n, nil })
	var answer int
	err = errors.Join(
		b.Register(c),
		b.Subscribe(ctx, "doubler", "double", double),
		c.Start(ctx),
		b.RequestJSON(ctx, "double", 21, &answer),
		c.Stop(ctx),
	)
	fmt.Println(answer, err)
	// Output: 42 <nil>
}
