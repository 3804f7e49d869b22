package lifecycle_test

import (
	"context"
	"errors"
	"fmt"

	"github.com/keelson/keelson/lifecycle"
)

func announcing(name string) lifecycle.Service {
	return lifecycle.Func(func(ctx context.Context, ready func()) error {
		fmt.Println(name, "is up")
		ready()
		<-ctx.Done()
		fmt.Println(name, "drains:", context.Cause(ctx))
		return nil
	})
}

func ExampleController() {
	ctx := context.Background()
	c := lifecycle.NewController(lifecycle.WithLogger(nil))
	fmt.Println(errors.Join(
		c.Register("api", announcing("api"), lifecycle.After("db")),
		c.Register("db", announcing("db")),
		c.Start(ctx),
		c.Restart(ctx, "db"),
		c.Stop(ctx),
	))
	// Output:
	// db is up
	// api is up
	// db drains: restart requested
	// db is up
	// api drains: stopped
	// db drains: stopped
	// <nil>
}

func ExampleSupervisor() {
	ctx := context.Background()
	c, tenants := lifecycle.NewController(lifecycle.WithLogger(nil)), lifecycle.NewSupervisor()
	gaveUp := make(chan error)
	broken := lifecycle.Worker(func(context.Context) error { return errors.New("no such queue") })
	err := errors.Join(
		c.Register("tenants", tenants),
		c.Start(ctx),
		tenants.Attach("acme", broken, lifecycle.NoRestart(), lifecycle.OnFailure(func(err error) { gaveUp <- err })),
	)
	fmt.Println(<-gaveUp)
	fmt.Println(c.Status().State, errors.Join(err, c.Stop(ctx)))
	// Output:
	// acme: failed: no such queue
	// up <nil>
}
