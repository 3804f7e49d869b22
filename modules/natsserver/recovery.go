package natsserver

import (
	"cmp"
	"context"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"slices"
	"strings"

	"github.com/nats-io/nats-server/v2/server"
	"github.com/nats-io/nats-server/v2/server/tpm"
	"go.uber.org/zap"

	"github.com/keelson/keelson/modules/natsserver/internal/store"
	"github.com/keelson/keelson/probes"
)

// openStore inspects the store, with the key that the server is going to use.
func openStore(opts *server.Options) (*store.Store, error) {
	encryption := store.Encryption{Key: opts.JetStreamKey, OldKey: opts.JetStreamOldKey, Cipher: opts.JetStreamCipher}
	if t := opts.JetStreamTpm; t.KeysFile != "" && encryption.Key == "" {
		const defaultRegister = 22
		// The server makes the same call, and reports a failure.
		encryption.Key, _ = tpm.LoadJetStreamEncryptionKeyFromTPM(t.SrkPassword, t.KeysFile, t.KeyPassword, cmp.Or(t.Pcr, defaultRegister))
	}
	return store.Open(opts.StoreDir, versionIsTested(), encryption)
}

// reviewLosses logs what the store has lost, and accepts what nats.accept-loss names.
func (s *Server) reviewLosses(g *generation) error {
	if g.store == nil {
		return nil
	}
	losses, err := store.Losses(g.options.StoreDir)
	if err != nil {
		return err
	}
	for _, loss := range losses {
		if !slices.Contains(s.config.AcceptLoss, loss.ID) {
			s.log.Error("the store has lost data", zap.String("loss", loss.Text), zap.String("copy", loss.Dir))
			continue
		}
		if err := store.Accept(g.options.StoreDir, loss); err != nil {
			return fmt.Errorf("nats.accept-loss: %w", err)
		}
		s.log.Info("accepted a loss", zap.String("loss", loss.Text))
	}
	return nil
}

// checkLosses degrades until an operator has accepted every loss.
func (s *Server) checkLosses(context.Context) error {
	g := s.running.Load()
	if g == nil || g.store == nil {
		return nil
	}
	losses, err := store.Losses(g.options.StoreDir)
	if err != nil {
		return fmt.Errorf("%w: the list of losses cannot be read: %w", probes.ErrDegraded, err)
	}
	if len(losses) == 0 {
		return nil
	}
	texts := make([]string, len(losses))
	for i, loss := range losses {
		texts[i] = fmt.Sprintf("%s (to accept this, move away %s, or start with --nats.accept-loss %s)", loss.Text, loss.Dir, loss.ID)
	}
	return fmt.Errorf("%w: %s", probes.ErrDegraded, strings.Join(texts, "; "))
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
