package natsbus

import (
	"fmt"
	"strconv"
	"time"
)

// The methods in this file need the puller's lock, except for pullWithGrant.

const (
	// lookAhead is how much work a puller fetches before its handlers need it.
	lookAhead = 100 * time.Millisecond
	// maxHeldBytes is how much data a puller may hold and still send a pull.
	maxHeldBytes = 8 << 20
	// busyExpiry is how long a pull lasts while messages flow, so that a stop can wait for it.
	busyExpiry = 250 * time.Millisecond
	// grantExpiry is how long a pull with a grant lasts on a server that keeps up. Its message is
	// already there, unless another process has taken it, and other pullers are waiting for the bytes.
	grantExpiry = 50 * time.Millisecond
	// lostAfter is how late the end of a pull may be before the pull counts as lost.
	lostAfter = 2 * time.Second

	// minGrant is also what a pull asks of the shared pool while it expects nothing larger. An idle
	// pull keeps its bytes for seconds, so asking for more would leave none for later subscriptions.
	minGrant = 64 << 10
	// maxBatchGrant bounds a grant that is larger than one message needs.
	maxBatchGrant = poolBytes / 4
	// deliveryOverhead covers the subjects, which a server counts in the size of a delivery.
	deliveryOverhead = 8 << 10
)

// minWindow lets concurrent handlers find work. The owner of a subscription with OrderBy takes
// work from nobody, and needs more room to find keys that are not busy.
func (p *puller) minWindow() int {
	if p.order != nil {
		return p.order.width.size(p.spec)
	}
	return min(2*p.spec.Concurrency-1, p.spec.Prefetch)
}

func (p *puller) freeWindow() int {
	free := p.window - len(p.held)
	if p.order != nil {
		if p.heldSize >= maxHeldBytes {
			free = 0
		}
		free = max(free, p.order.missing)
	}
	return free - p.wanted
}

// idleExpiry is how long a pull lasts while nothing comes, and so how long the loss of one
// can go unseen. It grows with the number of feeds, to bound their idle traffic.
func (p *puller) idleExpiry() time.Duration {
	return min(max(time.Duration(p.conn.feedCount.Load())*10*time.Millisecond, 4*time.Second), 30*time.Second)
}

func (p *puller) replySubject() string { return p.replyPrefix + strconv.Itoa(p.round) }

// refill follows every change. It sends a pull once half the window is free.
func (p *puller) refill() {
	p.lag.Store(int64(p.pending) + int64(p.away+len(p.held)-p.working))
	if p.wanted == 0 {
		p.endRound()
	}
	// With OrderBy, most of the window may wait behind one key for a long time.
	hasRoom := 2*p.freeWindow() >= p.window || p.order != nil && p.wanted == 0
	if p.awaitingGrant || p.allowance.granted > 0 || !hasRoom || !p.mayPull() {
		return
	}
	expiry := busyExpiry
	if time.Since(p.lastArrival) >= busyExpiry {
		expiry, p.window = p.idleExpiry(), p.minWindow()
	}
	batch := p.freeWindow()
	if batch <= 0 {
		return
	}
	likely := 2 * int64(batch) * p.lastSize
	share := p.conn.budget.takeShare(max(likely, minGrant, p.neededBytes))
	p.allowance.shared += share
	if share < p.neededBytes {
		p.conn.budget.giveBack(&p.allowance, share)
		p.awaitingGrant = true
		go p.pullWithGrant(max(p.neededBytes, min(likely, maxBatchGrant)))
		return
	}
	p.sendPull(batch, share, expiry)
}

func (p *puller) mayPull() bool {
	return !p.stopped && (p.heldSize < maxHeldBytes || p.order != nil) && p.nc.IsConnected()
}

// countOff takes messages and bytes off what the open pulls may still bring. A server says nothing
// when a message uses up exactly the bytes of a pull, so with no bytes left they are all over.
func (p *puller) countOff(messages int, bytes int64) {
	p.conn.budget.giveBack(&p.allowance, bytes)
	p.wanted = max(p.wanted-messages, 0)
	if p.allowance.total() == 0 {
		p.wanted = 0
	}
}

// endRound is for when no pull is open any more.
func (p *puller) endRound() {
	p.conn.budget.giveBack(&p.allowance, p.allowance.total())
	p.round++
	if p.noneWanted != nil {
		close(p.noneWanted)
		p.noneWanted = nil
	}
}

// largestMessage is the most that a message published today can count toward a pull.
func (p *puller) largestMessage() int64 { return p.nc.MaxPayload() + deliveryOverhead }

// noteLargerMessage records that the next message did not fit in the bytes that a pull had
// left. The server does not say how large it is, so the guess grows with each refusal.
func (p *puller) noteLargerMessage(didNotFit int64) {
	largest := p.largestMessage()
	if didNotFit >= largest { // it was stored under a larger max_payload
		p.neededBytes = 2 * didNotFit
		return
	}
	p.neededBytes = min(max(minGrant, 16*didNotFit, 2*p.lastSize), largest)
}

// pullWithGrant waits for the bytes, and then pulls if there is still reason to.
func (p *puller) pullWithGrant(size int64) {
	granted, err := p.conn.budget.awaitGrant(p.pulling, size)
	if err != nil {
		return // the puller has stopped
	}
	p.mu.Lock()
	defer p.mu.Unlock()
	p.awaitingGrant = false
	p.allowance.granted += granted
	// A pull for more messages than there are would keep the grant until it expires.
	batch := min(p.freeWindow(), max(int(p.pending)+p.away, 1))
	if batch <= 0 || !p.mayPull() {
		p.conn.budget.giveBack(&p.allowance, granted)
		return
	}
	expiry := min(grantExpiry+2*p.serverDelay, p.idleExpiry())
	p.grantEnds = time.Now().Add(expiry)
	p.sendPull(batch, size, expiry)
}

// noteExpiredPull learns how far the server is behind, if the pull had a grant. A server that needs
// longer to come to a pull than that lasts would otherwise never deliver a large message.
func (p *puller) noteExpiredPull() {
	if late := time.Since(p.grantEnds); p.allowance.granted > 0 && late > 0 {
		p.serverDelay = late + p.serverDelay/2
	}
}

// sendPull asks for up to batch messages and size bytes, within the consumer's limits.
func (p *puller) sendPull(batch int, size int64, expiry time.Duration) {
	size = max(size, 1) // to the server, zero means no limit
	if p.limits.batch > 0 {
		batch = min(batch, p.limits.batch)
	}
	if p.limits.expiry > 0 {
		expiry = min(expiry, p.limits.expiry)
	}
	if p.limits.bytes > 0 && size > p.limits.bytes {
		if p.neededBytes > p.limits.bytes { // only a pull that names no size can bring such a message
			batch, size = 1, 0
		} else {
			p.conn.budget.giveBack(&p.allowance, size-p.limits.bytes)
			size = p.limits.bytes
		}
	}
	p.neededBytes = 0

	end := time.Now().Add(expiry + lostAfter)
	if p.wanted == 0 || end.After(p.pullsEnd) {
		p.pullsEnd = end
	}
	p.wanted += batch
	p.tickBy(p.pullsEnd)
	request := fmt.Appendf(nil, `{"batch":%d,"expires":%d,"max_bytes":%d}`, batch, expiry, size)
	_ = p.nc.PublishRequest(p.pullSubject, p.replySubject(), request) // tick notices a pull that was lost
}

// fitWindow follows a call of the handler. The window grows by only one for each message,
// so that one quick message does not make a slow process take many.
func (p *puller) fitWindow(took time.Duration) {
	p.pace += (took - p.pace) / 4
	soonReached := p.spec.Concurrency * int(min(lookAhead/max(p.pace, 1), time.Duration(p.spec.Prefetch)))
	p.window = max(min(p.window+1, soonReached, p.spec.Prefetch), p.minWindow())
}
