// Directory serves a JetStream key-value bucket over HTTP, from memory:
//
//	go run ./examples/directory --nats.listen=127.0.0.1:4222
//	nats kv put directory greeting hello
//	curl 127.0.0.1:8080/entries/greeting
//
// It runs a NATS server of its own unless it is given --nats.url. It is ready while it
// is in step with the bucket, and answers from its last snapshot while it is not.
package main

import (
	"github.com/keelson/keelson/examples/directory/index"
	"github.com/keelson/keelson/kernel"
	"github.com/keelson/keelson/modules/chain"
	"github.com/keelson/keelson/modules/chain/eventlog"
	"github.com/keelson/keelson/modules/chain/kvsource"
	"github.com/keelson/keelson/modules/httpserver"
	"github.com/keelson/keelson/modules/natsclient"
	"github.com/keelson/keelson/modules/natsserver"
	"github.com/keelson/keelson/modules/ops"
	"github.com/keelson/keelson/modules/ops/pprof"
)

func main() {
	kernel.Main("directory",
		ops.Module, pprof.Module, httpserver.Module, natsserver.Module, natsclient.Module,
		kernel.Default("nats.store-dir", "directory-data"),
		index.Module,
		chain.Module[kvsource.Entry](index.NewSource,
			index.NewDebounce,
			(*index.Index).Plugin,
			eventlog.New[kvsource.Entry],
			chain.Probe[kvsource.Entry],
		),
		httpserver.Route("GET /entries/{key...}", newEntriesHandler),
	)
}
