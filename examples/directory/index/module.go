// Package index holds the parts that the two directory programs share.
package index

import (
	"go.uber.org/fx"

	"github.com/keelson/keelson/kernel"
	"github.com/keelson/keelson/modules/chain"
	"github.com/keelson/keelson/modules/chain/debounce"
	"github.com/keelson/keelson/modules/chain/kvsource"
	"github.com/keelson/keelson/modules/natsclient"
)

// Module provides the [*Index] and what [NewDebounce] needs. It has the program wait
// for a broker that is down, where it would otherwise fail to start.
var Module = fx.Module("index",
	fx.Provide(func() *Index { return &Index{} }),
	kernel.Config("debounce", debounce.Defaults()),
	kernel.Default("nats.start-unready", true),
)

// NewSource watches the bucket "directory".
func NewSource(client *natsclient.Client) (*kvsource.Source, error) {
	return kvsource.New(client, kvsource.Config{Bucket: "directory", Create: true})
}

// NewDebounce thins out the changes to each key.
func NewDebounce(config debounce.Config) (chain.Plugin[kvsource.Entry], error) {
	return debounce.New(config, func(e kvsource.Entry) string { return e.Key })
}
