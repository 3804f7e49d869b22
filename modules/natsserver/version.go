package natsserver

import (
	"slices"

	"github.com/nats-io/nats-server/v2/server"
)

// testedVersions are the releases of nats-server against which this package's use of its
// private details has been tested. A program may be built with any other, and then
// nothing private to the server is changed, in memory or on disk.
var testedVersions = []string{"2.15.3"}

func versionIsTested() bool { return slices.Contains(testedVersions, server.VERSION) }
