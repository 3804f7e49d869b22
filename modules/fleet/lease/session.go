package lease

import (
	"context"
	"crypto/rand"
	"encoding/json"
	"errors"
	"os"
	"strings"
	"sync/atomic"
	"time"

	"go.uber.org/zap"

	"github.com/keelson/keelson/lifecycle"
	"github.com/keelson/keelson/modules/fleet/internal/bucket"
)

// session is one unbroken run of this replica's heartbeats. Its leases end with it.
type session struct {
	id  string
	ctx context.Context
	end context.CancelCauseFunc
	// validUntil is when the session is lost, unless another heartbeat is confirmed.
	validUntil atomic.Pointer[time.Time]
}

// keepSessions begins a new session whenever the last is lost, until ctx ends.
func (c *Client) keepSessions(ctx context.Context) {
	for {
		s := &session{id: rand.Text()}
		s.ctx, s.end = context.WithCancelCause(context.Background())
		err := c.sendHeartbeats(ctx, s)
		s.end(ErrLost)
		began := c.setSession(nil, err) == s
		if ctx.Err() != nil {
			c.leave(lifecycle.StopContext(ctx), s)
			return
		}
		if began {
			c.log.Warn("this replica has lost its leases", zap.Error(err))
		}
		sleep(ctx, c.retryWait())
	}
}

// sendHeartbeats returns when ctx ends or the session is lost, with the latest error.
func (c *Client) sendHeartbeats(ctx context.Context, s *session) error {
	key, sentAt, duration := replicaPrefix+s.id, time.Now(), c.wantedDuration()
	c.inForce.Store(int64(duration))
	revision, err := c.swap(ctx, key, heartbeatValue(duration), 0)
	if err != nil {
		return err
	}
	// The others start their clocks after the write, so counting from before it is safe.
	validUntil := sentAt.Add(validity(duration))
	lose := time.AfterFunc(time.Until(validUntil), func() { s.end(ErrLost) })
	defer lose.Stop()
	setValidUntil := func(t time.Time) {
		validUntil = t
		s.validUntil.Store(&t)
		lose.Reset(time.Until(t))
	}
	setValidUntil(validUntil)
	c.setSession(s, nil)

	wait := heartbeatInterval(duration)
	for {
		duration = c.awaitNextHeartbeat(ctx, s, wait, duration)
		sentAt = time.Now()
		// After a pause of the process, this goroutine may wake before the timer does.
		if ctx.Err() != nil || s.ctx.Err() != nil || sentAt.After(validUntil) {
			return errors.Join(errNoHeartbeat, err)
		}
		// A heartbeat can be stored and never confirmed. So a shorter duration binds this
		// replica from before it is sent, and a longer one only once it is confirmed.
		c.inForce.Store(int64(min(duration, c.Duration())))
		validIfStored := sentAt.Add(validity(duration))
		if validIfStored.Before(validUntil) {
			setValidUntil(validIfStored)
		}
		var written uint64
		written, err = c.swap(ctx, key, heartbeatValue(duration), revision)
		wait = c.retryWait()
		switch {
		case err == nil:
			c.inForce.Store(int64(duration))
			revision = written
			setValidUntil(validIfStored)
			wait = heartbeatInterval(duration) - time.Since(sentAt)
		case errors.Is(err, bucket.ErrConflict):
			// Only this session writes a value there, so that is a heartbeat whose answer was lost.
			stored := c.store.Entry(key)
			if stored.Value == "" {
				return errEndedByAnother
			}
			if stored.Revision > revision {
				revision, wait = stored.Revision, 0
			}
		}
	}
}

// awaitNextHeartbeat returns the duration to send. It returns early if that is no longer last.
func (c *Client) awaitNextHeartbeat(ctx context.Context, s *session, wait, last time.Duration) time.Duration {
	due := time.After(wait)
	for {
		select {
		case <-time.After(time.Second):
			if c.wantedDuration() == last {
				continue
			}
		case <-due:
		case <-s.ctx.Done():
		case <-ctx.Done():
		}
		return c.wantedDuration()
	}
}

func heartbeatValue(duration time.Duration) string {
	host, _ := os.Hostname()                                                            // only for people to read
	value, _ := json.Marshal(Replica{Host: host, PID: os.Getpid(), Duration: duration}) // these always encode
	return string(value)
}

var (
	errNoHeartbeat    = errors.New("no heartbeat was confirmed in time")
	errEndedByAnother = errors.New("another replica took this one for dead")
)

// setSession returns the session that it replaces.
func (c *Client) setSession(s *session, problem error) *session {
	c.mu.Lock()
	defer c.mu.Unlock()
	old := c.session
	c.session, c.problem = s, problem
	if old != s {
		c.wakeAll()
	}
	return old
}

// leave ends the heartbeat at a stop, so that the others need not wait for it to expire. It
// does so only if every lease has been released, since work may still run under any other.
func (c *Client) leave(ctx context.Context, s *session) {
	ctx, cancel := context.WithTimeout(ctx, c.Grace())
	defer cancel()
	if !c.awaitReleases(ctx) || !c.store.Connected() {
		return
	}
	// A heartbeat that the stop interrupted may have been stored, so try twice.
	for range 2 {
		stored := c.store.Entry(replicaPrefix + s.id)
		if _, err := c.swap(ctx, stored.Key, "", stored.Revision); !errors.Is(err, bucket.ErrConflict) {
			return
		}
	}
}

// awaitReleases reports whether every lease was released before ctx ended.
func (c *Client) awaitReleases(ctx context.Context) bool {
	for {
		var released <-chan struct{}
		c.mu.Lock()
		for key := range c.inUse {
			if strings.HasPrefix(key, leasePrefix) {
				released = c.waitFor(key)
				break
			}
		}
		woken := c.replicasChanged
		c.mu.Unlock()
		if released == nil {
			return true
		}
		select {
		case <-released:
		case <-woken:
		case <-ctx.Done():
			return false
		}
	}
}
