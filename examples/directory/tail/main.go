// Tail prints the directory and then its changes. It is made of the parts of the
// directory program, with another list of modules and no servers:
//
//	go run ./examples/directory/tail --nats.url=nats://127.0.0.1:4222
package main

import (
	"fmt"

	"github.com/keelson/keelson/examples/directory/index"
	"github.com/keelson/keelson/kernel"
	"github.com/keelson/keelson/modules/chain"
	"github.com/keelson/keelson/modules/chain/kvsource"
	"github.com/keelson/keelson/modules/natsclient"
)

func main() {
	kernel.Main("directory-tail",
		natsclient.Module,
		index.Module,
		chain.Module[kvsource.Entry](index.NewSource,
			index.NewDebounce,
			(*index.Index).Plugin,
			chain.Plugin[kvsource.Entry]{Name: "print", Handle: show},
		),
	)
}

func show(e chain.Event[kvsource.Entry], link *chain.Link[kvsource.Entry]) {
	switch {
	case e.Command != "":
		fmt.Printf("# %s\n", e.Command)
	case e.Live() && e.Payload.Deleted:
		fmt.Printf("delete %q\n", e.Payload.Key)
	case e.Live():
		fmt.Printf("put %q %q\n", e.Payload.Key, e.Payload.Value)
	}
	link.Next(e)
}
