package natsclient

import (
	"context"
	"crypto/sha256"
	"errors"
	"fmt"
	"os"
	"time"

	"go.uber.org/zap"

	"github.com/keelson/keelson/probes"
)

const (
	fileInterval = 500 * time.Millisecond
	// Files that the broker refused are tried again this often, since a file may change
	// before the broker has learnt of the change.
	refusedFileInterval = 5 * time.Second
	// replaceTimeout bounds the wait for the old connection's leases, and again its drain.
	replaceTimeout = 10 * time.Second
)

// fileContents returns a digest of the credential and TLS files that are in use.
func (c Config) fileContents() string {
	digest := sha256.New()
	for _, path := range []string{c.CredsFile, c.NkeyFile, c.TLS.CAFile, c.TLS.CertFile, c.TLS.KeyFile} {
		if path != "" {
			data, _ := os.ReadFile(path) // the attempt to connect says what is wrong with it
			_, _ = fmt.Fprintf(digest, "%d:%s", len(data), data)
		}
	}
	return string(digest.Sum(nil))
}

// fileWatch notices that the credential or TLS files hold something new. The configuration
// has only their names, so a reload does not.
type fileWatch struct {
	client *Client
	ticker *time.Ticker

	refused   string // the contents that were last refused
	refusedAt time.Time
}

func newFileWatch(c *Client) *fileWatch {
	return &fileWatch{client: c, ticker: time.NewTicker(fileInterval)}
}

func (w *fileWatch) stop() {
	w.ticker.Stop()
	w.client.setFileProblem(nil)
}

// redial returns a new session if the files have changed and the broker accepts them.
// Otherwise the current one goes on, and the client is degraded.
func (w *fileWatch) redial(ctx context.Context, current *session) *session {
	c, contents := w.client, current.config.fileContents()
	if contents == current.files {
		w.refused = ""
		c.setFileProblem(nil)
		return nil
	}
	if contents == w.refused && time.Since(w.refusedAt) < refusedFileInterval {
		return nil
	}
	next, err := c.dial(ctx, current.config)
	if err != nil {
		err = fmt.Errorf("the credential or TLS files have changed, and the old connection is kept: %w", err)
		if contents != w.refused {
			c.log.Warn("cannot connect with the new files", zap.Error(err))
		}
		w.refused, w.refusedAt = contents, time.Now()
	}
	c.setFileProblem(err)
	return next
}

func (c *Client) setFileProblem(err error) {
	var problem *error
	if err != nil {
		degraded := fmt.Errorf("%w: %w", probes.ErrDegraded, err)
		problem = &degraded
	}
	if c.fileProblem.Swap(problem) != problem {
		c.wakeCheck()
	}
}

// replace moves the client's users from one session to the next. The client counts as
// connected throughout.
func (c *Client) replace(ctx context.Context, old, next *session) {
	defer old.close()
	old.deactivate()
	next.activate()
	leases, cancel := context.WithTimeout(ctx, replaceTimeout)
	defer cancel()
	leaseErr := old.withdraw(leases)
	c.handle.Publish(ctx, next.conn)

	// A stop must not cut this short, or what was published would be lost.
	drain, cancel := context.WithTimeout(context.WithoutCancel(ctx), replaceTimeout)
	defer cancel()
	if err := errors.Join(leaseErr, old.drain(drain)); err != nil {
		c.log.Warn("the old connection did not end cleanly", zap.Error(err))
	}
	c.log.Info("connected with the new credential or TLS files")
}
