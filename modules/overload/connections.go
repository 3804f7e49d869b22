package overload

import (
	"cmp"
	"slices"
	"sync"
	"time"
)

// Conn is a connection that a server has accepted. It must be comparable, as a pointer is.
type Conn interface {
	// IdleFor returns how long the connection has had no work, or zero if it has some.
	IdleFor() time.Duration
	// CloseIfIdle closes the connection unless it has work, and reports whether it did.
	CloseIfIdle() bool
}

// ConnKey is the key for which the context of a call returns the [Conn] that carries it. If
// the call is exempted, the connection then counts as one with a stream.
type ConnKey struct{}

// The limits on descriptors and memory belong to the process, whatever servers and applications
// it runs, so the connections that count against them are kept for the whole process too.
var (
	ordinaryConns = connPool{capacity: func(limit, reserve, streaming int) int { return min(limit-reserve, connsThatFitInMemory(streaming)) }}
	reservedConns = connPool{capacity: func(_, reserve, _ int) int { return reserve / 4 }}
)

const (
	// minReserve is what a store, the listeners and a few outbound connections need. Under a
	// very low limit, the reserve is half of it.
	minReserve = 64
	// roomInterval is the least time between two searches for an idle connection that find none.
	roomInterval = 10 * time.Millisecond
)

// connPool is the connections that share a part of the limits on descriptors and memory.
type connPool struct {
	capacity func(limit, reserve, streaming int) int

	mu      sync.Mutex // guards the rest
	conns   map[Conn]*Limiter
	streams map[Conn]int // of those that carry any
	idle    []idleConn   // as last searched, so that one search serves many new connections
}

type idleConn struct {
	conn    Conn
	owner   *Limiter
	idleFor time.Duration
}

// AddConn counts a connection that has just been accepted, until RemoveConn. If the process
// has too many, it closes the one that has been idle longest, on whichever server. If none is
// idle it waits, and so leaves further clients in the kernel's queue. Closing stop ends the
// wait, and the connection is then counted all the same.
func (l *Limiter) AddConn(c Conn, stop <-chan struct{}) {
	for waited := false; !l.pool.add(c, l, l.maxConns()); {
		began := time.Now()
		if l.closeIdlest(l.pool) {
			continue
		}
		if !waited {
			waited = true
			l.count(reasonConnDelayed)
		}
		select {
		case <-time.After(roomInterval + 10*time.Since(began)): // searching must not take the CPU
		case <-stop:
			l.pool.add(c, l, 0)
			return
		}
	}
}

// RemoveConn is for a connection that has been closed. It may be called more than once.
func (l *Limiter) RemoveConn(c Conn) {
	l.pool.mu.Lock()
	defer l.pool.mu.Unlock()
	if l.pool.conns[c] != nil {
		delete(l.pool.conns, c)
		delete(l.pool.streams, c)
		l.conns.Add(-1)
	}
	if len(l.pool.idle) > 2*len(l.pool.conns) { // or it would keep closed connections in memory
		l.pool.idle = nil
	}
}

// DedicateConn says that a connection is one stream from now on, as when it has been hijacked.
// It then counts against the memory limit only for what it takes.
func (l *Limiter) DedicateConn(c Conn) { l.pool.countStreams(c, 1) }

// FreeDescriptor closes an idle connection, and reports whether there was one. It is for a
// server that cannot accept because something else has used up the reserve.
func (l *Limiter) FreeDescriptor() bool {
	return l.config.Current().DescriptorReserve > 0 && (l.closeIdlest(&ordinaryConns) || l.closeIdlest(l.pool))
}

// maxConns returns how many connections the limiter's pool may have, or zero for any number.
func (l *Limiter) maxConns() int {
	percent := l.config.Current().DescriptorReserve
	if percent == 0 {
		return 0
	}
	limit := descriptorLimit()
	reserve := max(int(int64(limit)*int64(percent)/100), min(minReserve, limit/2))
	return max(1, l.pool.capacity(limit, reserve, l.pool.streaming()))
}

// streaming returns how many connections carry a stream.
func (p *connPool) streaming() int {
	p.mu.Lock()
	defer p.mu.Unlock()
	return len(p.streams)
}

func (p *connPool) countStreams(c Conn, change int) {
	p.mu.Lock()
	defer p.mu.Unlock()
	if p.conns[c] == nil {
		return
	}
	p.streams[c] += change
	if p.streams[c] == 0 {
		delete(p.streams, c)
	}
}

// add reports whether there was room.
func (p *connPool) add(c Conn, owner *Limiter, capacity int) bool {
	p.mu.Lock()
	defer p.mu.Unlock()
	if capacity > 0 && len(p.conns) >= capacity {
		return false
	}
	if p.conns == nil {
		p.conns, p.streams = map[Conn]*Limiter{}, map[Conn]int{}
	}
	p.conns[c] = owner
	owner.conns.Add(1)
	return true
}

// closeIdlest reports whether it has closed a connection.
func (l *Limiter) closeIdlest(p *connPool) bool {
	for searched := false; ; {
		next, found := p.takeIdle()
		switch {
		case !found && searched:
			return false
		case !found:
			searched = true
			p.searchIdle(l.Shedding() || l.scheduler.isCongested(l.clock()))
		// One that has had work since the search is no longer among the idlest.
		case next.conn.IdleFor() >= next.idleFor && next.conn.CloseIfIdle():
			next.owner.RemoveConn(next.conn)
			next.owner.count(reasonConnClosed)
			return true
		}
	}
}

func (p *connPool) takeIdle() (next idleConn, found bool) {
	p.mu.Lock()
	defer p.mu.Unlock()
	for len(p.idle) > 0 && !found {
		last := len(p.idle) - 1
		next = p.idle[last]
		p.idle = slices.Delete(p.idle, last, last+1)
		found = p.conns[next.conn] != nil
	}
	return next, found
}

func (p *connPool) searchIdle(overloaded bool) {
	p.mu.Lock()
	all := make([]idleConn, 0, len(p.conns))
	for conn, owner := range p.conns {
		all = append(all, idleConn{conn: conn, owner: owner})
	}
	p.mu.Unlock()

	for i := range all {
		all[i].idleFor = all[i].conn.IdleFor()
	}
	grace := idleGrace(len(all), overloaded)
	all = slices.DeleteFunc(all, func(c idleConn) bool { return c.idleFor < grace })
	slices.SortFunc(all, func(a, b idleConn) int { return cmp.Compare(a.idleFor, b.idleFor) })

	p.mu.Lock()
	defer p.mu.Unlock()
	p.idle = all
}

// idleGrace is how long one of so many connections is safe from being closed. It is short while
// the server has time to accept others, or clients that call often would keep the rest out.
//
// In an overload, a client with thousands is slow to use each. If they were closed as fast as it
// can open others, neither side would do anything else. A small pool has to turn over more often,
// or few could come in.
func idleGrace(conns int, overloaded bool) time.Duration {
	const least, most, forEach = 100 * time.Millisecond, 2 * time.Second, 500 * time.Microsecond
	if !overloaded {
		return least
	}
	return min(max(time.Duration(conns)*forEach, least), most)
}

// CountStalled counts a call or a connection that the server has cut because its client
// stopped taking replies.
func (l *Limiter) CountStalled() { l.count(reasonStalled) }
