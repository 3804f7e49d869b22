package chain_test

import (
	"context"
	"fmt"

	"go.uber.org/fx"

	"github.com/keelson/keelson/kernel"
	"github.com/keelson/keelson/modules/chain"
)

func ExampleModule() {
	read := make(chan struct{})
	words := chain.SourceFunc[string](func(ctx context.Context, feed *chain.Feed[string]) error {
		feed.Raise(chain.Connected)
		for _, word := range []string{"keel", "a", "mast"} {
			if err := feed.Emit(ctx, word); err != nil {
				return err
			}
		}
		feed.Raise(chain.Swept)
		close(read)
		<-ctx.Done()
		return nil
	})
	short := chain.Plugin[string]{Name: "short", Handle: func(e chain.Event[string], link *chain.Link[string]) {
		if len(e.Payload) == 1 {
			link.Drop(e)
			return
		}
		link.Next(e)
	}}
	show := chain.Plugin[string]{Name: "show", Handle: func(e chain.Event[string], link *chain.Link[string]) {
		fmt.Printf("%s%s warm=%v dropped=%q\n", e.Command, e.Payload, e.Warm, e.DroppedBy)
		link.Next(e)
	}}

	app := fx.New(kernel.Module, fx.NopLogger, kernel.Set("log.level", "error"), chain.Module[string](words, short, show))
	if err := app.Start(context.Background()); err != nil {
		fmt.Println(err)
		return
	}
	<-read
	fmt.Println(app.Stop(context.Background()))
	// Output:
	// connected warm=false dropped=""
	// keel warm=false dropped=""
	// a warm=false dropped="short"
	// mast warm=false dropped=""
	// swept warm=true dropped=""
	// disconnected warm=false dropped=""
	// <nil>
}
