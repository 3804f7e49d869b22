package natsserver

import (
	"fmt"
	"io/fs"
	"os"
	"path/filepath"

	"github.com/gofrs/flock"
	"github.com/nats-io/nats-server/v2/server"
)

// lockStore keeps a second server out of dir, which NATS does not: two would overwrite
// each other's messages. The system releases the lock of a process that dies.
func lockStore(dir string) (*flock.Flock, error) {
	if err := os.MkdirAll(dir, 0o700); err != nil {
		return nil, fmt.Errorf("the store cannot be opened: %w (set --nats.store-dir)", err)
	}
	lock := flock.New(filepath.Join(dir, "keelson.lock"))
	locked, err := lock.TryLock()
	if err != nil {
		return nil, fmt.Errorf("the store cannot be locked: %w (set --nats.store-dir)", err)
	}
	if !locked {
		return nil, fmt.Errorf("the store %s is in use by another server (stop that, or set --nats.store-dir)", dir)
	}
	return lock, nil
}

// checkRecovery fails if a stream with messages on disk could not be loaded. NATS would
// run on without it. One with no messages is what a crash during its creation leaves.
// In a cluster, the peers repair a stream.
func checkRecovery(ns *server.Server) error {
	config := ns.JetStreamConfig()
	if config == nil || ns.JetStreamIsClustered() {
		return nil
	}
	for _, problem := range healthz(ns, server.HealthzOptions{}) {
		if problem.Stream == "" {
			continue
		}
		dir := filepath.Join(config.StoreDir, problem.Account, "streams", problem.Stream)
		if blocks, _ := fs.Glob(os.DirFS(dir), "msgs/*.blk"); anyData(dir, blocks) {
			return fmt.Errorf("%s: restore %s, or move it away to start without its messages", problem.Error, dir)
		}
	}
	return nil
}

func anyData(dir string, names []string) bool {
	for _, name := range names {
		if info, err := os.Stat(filepath.Join(dir, name)); err != nil || info.Size() > 0 {
			return true
		}
	}
	return false
}
