package natsbus

import (
	"context"
	"sync"
	"time"
)

const (
	// lockLasts is how long the server keeps the lock of a replica that has died.
	lockLasts = 6 * time.Second
	// lockSharedFor is how long further changes may begin under a lock that this process holds.
	lockSharedFor = 1500 * time.Millisecond
	// lockPoll is the longest wait between two tries to take the lock.
	lockPoll = 100 * time.Millisecond
)

// changeLock lets one replica at a time change streams and consumers. JetStream has no
// conditional update for them, so two that read, merge and write at once would lose one's
// part. Only creation is atomic, so the lock is a consumer that its holder creates.
//
// The changes that one process makes at the same time share one hold on the lock.
type changeLock struct {
	conn *conn
	turn chan struct{} // lets one goroutine at a time take the lock or join a hold

	mu   sync.Mutex // guards last, and the users of every hold
	last *lockHold
}

// lockHold is one period in which this process has the lock.
type lockHold struct {
	began    time.Time   // no later than when the server's timer started
	view     *rosterView // read under the lock
	users    int
	released chan struct{}
}

// change calls f under the lock, with a view of the roster that was read under it. If the
// server does not allow the lock, f is called without it, and the view has that error.
func (k *changeLock) change(ctx context.Context, f func(context.Context, *link, *rosterView) error) error {
	hold, err := k.join(ctx)
	view := &rosterView{err: err, own: &announcement{}}
	switch {
	case err == nil:
		defer k.leave(ctx, hold)
		var cancel context.CancelFunc
		ctx, cancel = context.WithDeadline(ctx, hold.began.Add(lockLasts-time.Second))
		defer cancel()
		view = hold.view
	case temporary(err):
		return err
	}
	return k.conn.try(ctx, tryLimit, func(ctx context.Context, l *link) error { return f(ctx, l, view) })
}

func (k *changeLock) join(ctx context.Context) (*lockHold, error) {
	if err := k.conn.roster.view.Load().err; forbidden(err) {
		return nil, err
	}
	select {
	case k.turn <- struct{}{}:
		defer func() { <-k.turn }()
	case <-ctx.Done():
		return nil, ctx.Err()
	}
	k.mu.Lock()
	last := k.last
	if last != nil && last.users > 0 && time.Since(last.began) < lockSharedFor {
		last.users++
		k.mu.Unlock()
		return last, nil
	}
	inUse := last != nil && last.users > 0
	k.mu.Unlock()

	if last != nil {
		select {
		case <-last.released:
		case <-ctx.Done():
			return nil, ctx.Err()
		}
	}
	// A process with thousands of changes to make lets the others have a turn.
	if inUse && !sleep(ctx, lockPoll) {
		return nil, ctx.Err()
	}
	return k.take(ctx)
}

func (k *changeLock) take(ctx context.Context) (*lockHold, error) {
	began, err := k.conn.takeMarker(ctx, lockName)
	if err != nil {
		return nil, err
	}
	hold := &lockHold{began: began, users: 1, released: make(chan struct{})}
	k.mu.Lock()
	k.last = hold
	k.mu.Unlock()
	hold.view, err = k.conn.roster.readSince(ctx, time.Now())
	if err != nil {
		k.leave(ctx, hold)
		return nil, err
	}
	return hold, nil
}

func (k *changeLock) leave(ctx context.Context, hold *lockHold) {
	k.mu.Lock()
	hold.users--
	isLast := hold.users == 0
	k.mu.Unlock()
	if !isLast {
		return
	}
	defer close(hold.released)
	// After lockLasts, the lock may be another replica's.
	ctx, cancel := context.WithDeadline(context.WithoutCancel(ctx), hold.began.Add(lockLasts))
	defer cancel()
	if ctx.Err() == nil {
		k.conn.deleteMarker(ctx, lockName)
	}
}
