//go:build unix

package main

import (
	"context"
	"encoding/json"
	"errors"
	"sync"
	"sync/atomic"
	"time"

	"github.com/go-logr/logr"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	"k8s.io/apimachinery/pkg/runtime/schema"
	"k8s.io/client-go/tools/leaderelection"
	"k8s.io/client-go/tools/leaderelection/resourcelock"
)

// electionFailover is singletonFailover for client-go's leader election, with the times that
// Kubernetes' components and controller-runtime use by default. Releasing the lock at a stop
// is not their default, but it is the quicker way. A killed candidate stops writing.
func electionFailover(m *meter, killed bool) {
	var candidates sync.WaitGroup
	defer candidates.Wait()
	store, leading := &electionRecord{}, make(chan struct{})
	run := func(name string) (*memoryLock, context.CancelFunc) {
		ctx, stop := context.WithCancel(logr.NewContext(context.Background(), logr.Discard()))
		lock := &memoryLock{store: store, identity: name}
		candidates.Go(func() {
			leaderelection.RunOrDie(ctx, leaderelection.LeaderElectionConfig{
				Lock: lock, LeaseDuration: 15 * time.Second, RenewDeadline: 10 * time.Second, RetryPeriod: 2 * time.Second, ReleaseOnCancel: true,
				Callbacks: leaderelection.LeaderCallbacks{OnStartedLeading: func(context.Context) { leading <- struct{}{} }, OnStoppedLeading: func() {}},
			})
		})
		return lock, stop
	}
	first, stopFirst := run("first")
	<-leading
	_, stopSecond := run("second")
	defer stopSecond()
	settleRandomly()
	m.time(1, func() {
		first.dead.Store(killed)
		stopFirst()
		<-leading
	})
}

// electionRecord stands for the Lease object in Kubernetes' API.
type electionRecord struct {
	mu      sync.Mutex // guards the rest
	record  resourcelock.LeaderElectionRecord
	version int // 0 until it is created
}

// memoryLock is one candidate's view of the record.
type memoryLock struct {
	store    *electionRecord
	identity string
	version  int // that it last saw
	dead     atomic.Bool
}

func (l *memoryLock) Get(context.Context) (*resourcelock.LeaderElectionRecord, []byte, error) {
	l.store.mu.Lock()
	defer l.store.mu.Unlock()
	if l.store.version == 0 {
		return nil, nil, apierrors.NewNotFound(schema.GroupResource{}, "lock")
	}
	record := l.store.record
	l.version = l.store.version
	return &record, must(json.Marshal(record)), nil
}

func (l *memoryLock) Create(ctx context.Context, record resourcelock.LeaderElectionRecord) error {
	return l.Update(ctx, record)
}

func (l *memoryLock) Update(_ context.Context, record resourcelock.LeaderElectionRecord) error {
	l.store.mu.Lock()
	defer l.store.mu.Unlock()
	if l.dead.Load() || l.version != l.store.version {
		return errors.New("the write was refused")
	}
	l.store.version++
	l.store.record, l.version = record, l.store.version
	return nil
}

func (l *memoryLock) RecordEvent(string) {}
func (l *memoryLock) Identity() string   { return l.identity }
func (l *memoryLock) Describe() string   { return "memory" }
