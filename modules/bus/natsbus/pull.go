package natsbus

import (
	"context"
	"errors"
	"fmt"
	"strconv"
	"strings"
	"sync"
	"sync/atomic"
	"time"

	"github.com/nats-io/nats.go"
	"github.com/nats-io/nats.go/jetstream"

	"github.com/keelson/keelson/modules/bus"
)

// puller is the feed of a durable subscription. nats.go's own Consume fetches a fixed
// number of messages ahead, and their deadlines run while they wait, so a slow process
// takes more than it can handle and has it redelivered. A puller sizes its window to the
// pace of its handlers, extends the deadline of all that it holds, and hands back what it
// has not begun.
//
// This file receives messages. refill.go asks for them, claim.go settles them, tick.go
// does what is due by the clock, and handback.go stops.
type puller struct {
	*intake
	consumer    *consumer
	order       *sequencer // set if the subscription has OrderBy
	spec        bus.Spec
	owner       context.Context // of the subscriber's generation
	pulling     context.Context // ends at Stop
	endPulling  context.CancelFunc
	sub         *nats.Subscription
	refusals    *refusalWatch
	pullSubject string
	replyPrefix string // with the round, it makes the reply subject of a pull
	clustered   bool   // messages may pass through other servers on their way
	lag         atomic.Int64

	mu       sync.Mutex // guards the rest, and the claims
	limits   pullLimits
	held     map[place]*claim
	heldSize int // the bytes of data in held
	working  int // how many of the held messages have begun

	pending        uint64    // messages that the server has not yet delivered to anyone
	pendingKnownAt time.Time // when the server last said so
	away           int       // delivered, unacknowledged and not held: awaiting a retry, or in another process
	awayKnownAt    time.Time

	window      int           // how many messages may be held or wanted
	pace        time.Duration // the average time of one call of the handler
	wanted      int           // messages that were asked for and have not come
	allowance   allowance     // the bytes that the open pulls may still bring
	round       int           // grows whenever no pull is open, so that late news of old pulls can be told apart
	pullsEnd    time.Time     // when every pull that was sent must be over
	grantEnds   time.Time     // when the latest pull with a grant expires
	serverDelay time.Duration // how late such pulls have ended
	lastSize    int64         // of the latest message
	lastArrival time.Time
	lastFirst   time.Time // when a message last came for the first time
	neededBytes int64     // if not zero, the next pull must allow this much for a message to fit

	noneWanted chan struct{} // if set, it is closed when wanted reaches zero
	lastAcked  string        // the reply subject of the latest acknowledged message
	timer      *time.Timer
	tickAt     time.Time

	awaitingGrant, checking, blocked, stopped, closed bool
}

// pullLimits is what the consumer's settings allow. Zero or less is no limit.
type pullLimits struct {
	batch, unacknowledged int
	bytes                 int64
	expiry                time.Duration
}

func limitsOf(config jetstream.ConsumerConfig) pullLimits {
	return pullLimits{
		batch: config.MaxRequestBatch, unacknowledged: config.MaxAckPending,
		bytes: int64(config.MaxRequestMaxBytes), expiry: config.MaxRequestExpires,
	}
}

var errDeleted = errors.New("its consumer was deleted on the server")

func (c *conn) pull(ctx context.Context, spec bus.Spec, inbox *bus.Inbox) (bus.Feed, error) {
	if spec.Stream == delayedStream { // a relay outlives the generation of the bus that asked for it
		if err := c.needDelayed(ctx); err != nil {
			return nil, err
		}
	}
	consumer, err := c.openConsumer(ctx, spec)
	if err != nil {
		return nil, err
	}
	p, err := c.startPuller(ctx, ctx, consumer, inbox, nil)
	if err != nil {
		consumer.close(ctx, false)
		return nil, err
	}
	return p, nil
}

// startPuller returns once the server has accepted the first pull, within ctx. order may be nil.
func (c *conn) startPuller(ctx, owner context.Context, consumer *consumer, inbox *bus.Inbox, order *sequencer) (*puller, error) {
	info := consumer.latest.Load()
	p := &puller{
		intake: &intake{conn: c, inbox: inbox}, consumer: consumer, order: order, spec: consumer.spec, owner: owner, clustered: info.Cluster != nil,
		limits: limitsOf(info.Config), held: map[place]*claim{}, pending: info.NumPending, away: info.NumAckPending,
	}
	p.window, p.resumed = p.minWindow(), p.startOver
	consumer.puller.Store(p)
	if order != nil { // a server that has restarted may have forgotten deliveries and acknowledgements
		order.puller, p.resumed = p, order.end
	}
	if err := c.try(ctx, c.Timeout(), p.open); err != nil {
		return nil, classify(err)
	}
	c.track(p.intake)
	return p, nil
}

// open subscribes to the puller's inbox and sends the first pull, and returns once the server
// has accepted both.
func (p *puller) open(ctx context.Context, l *link) (err error) {
	consumer := p.spec.Stream + "." + consumerName(p.spec.Name)
	p.attach(l)
	p.pullSubject = l.APIPrefix() + "CONSUMER.MSG.NEXT." + consumer
	p.replyPrefix = l.NATS.NewInbox() + "."
	// Newer servers may put the domain and the account in the subject of an acknowledgement.
	publishes := []string{p.pullSubject, "$JS.ACK." + consumer + ".>", "$JS.ACK.*.*." + consumer + ".>"}
	p.refusals = watchRefusals(l, l.NATS, p.replyPrefix+"*", publishes, p.inbox.Fail)
	p.sub, err = subscribe(l.NATS, p.replyPrefix+"*", "", p.receive)
	if err != nil {
		p.refusals.stop()
		return err
	}
	p.conn.budget.pullers.Add(1)
	p.mu.Lock()
	p.pulling, p.endPulling = context.WithCancel(p.conn.ctx)
	p.timer, p.tickAt = time.AfterFunc(p.idleExpiry(), p.tick), time.Now().Add(p.idleExpiry())
	p.refill()
	p.mu.Unlock()

	if err := p.refusals.confirm(ctx); err != nil {
		// The first pull may have brought a message, which is handed back even if ctx has ended.
		closing, cancel := context.WithTimeout(context.WithoutCancel(ctx), time.Second)
		defer cancel()
		p.Stop(closing)
		return errors.Join(err, p.Close(closing))
	}
	return nil
}

func (p *puller) receive(msg *nats.Msg) {
	if msg.Reply == "" {
		p.receiveStatus(msg)
		return
	}
	meta, err := msg.Metadata()
	if err != nil {
		return // it is not from JetStream
	}
	own := p.consumer.accepts(msg, meta)
	now, size := time.Now(), int64(msg.Size())
	c := &claim{puller: p, place: place{meta.Sequence.Stream, meta.Timestamp.UnixNano()}, msg: msg, attempt: int(meta.NumDelivered), extendedAt: now}
	m := decode(msg)
	m.ReplyTo, m.Attempt, m.Sequence = "", c.attempt, c.sequence

	p.mu.Lock()
	defer p.mu.Unlock()
	p.countOff(1, size)
	p.pending, p.pendingKnownAt = meta.NumPending, now
	p.lastSize, p.lastArrival = size, now
	// Handing back takes no time, so this process would fetch all that waits for a slower version.
	if !own && c.attempt > immediateHandBacks {
		p.window = p.minWindow()
	}
	// After an outage, the server may send again what is still held here.
	isNew := own && p.held[c.place] == nil
	if p.order != nil {
		isNew = p.order.arrived(c, meta.Sequence.Consumer, own)
	}
	if isNew && !p.closed {
		p.held[c.place] = c
		p.heldSize += len(msg.Data)
		if c.attempt > 1 {
			p.away = max(p.away-1, 0)
		} else {
			p.lastFirst = now
		}
		p.tickBy(now.Add(p.extendEvery()))
		if p.order != nil {
			p.order.stage(m, c)
		} else {
			p.inbox.Put(m, c)
		}
	}
	p.refill()
}

// askAgainAfter is the wait before a new pull, when the server could not take the last one.
const askAgainAfter = 200 * time.Millisecond

// receiveStatus handles the end of a pull, or the answer to an acknowledgement.
func (p *puller) receiveStatus(msg *nats.Msg) {
	status, description := msg.Header.Get("Status"), msg.Header.Get("Description")
	if status == "" && p.order != nil {
		p.order.noteConfirmed(msg.Subject)
		return
	}
	unfilled, countErr := strconv.Atoi(msg.Header.Get("Nats-Pending-Messages"))
	unusedBytes, _ := strconv.ParseInt(msg.Header.Get("Nats-Pending-Bytes"), 10, 64) // zero if there is none

	p.mu.Lock()
	defer p.mu.Unlock()
	switch {
	case strings.EqualFold(description, "Consumer Deleted"):
		p.inbox.Fail(errDeleted)
	case status == "400":
		p.inbox.Fail(fmt.Errorf("the server refuses its pulls: %s", description))
	case msg.Subject != p.replySubject():
		// The pull belongs to an earlier round, and is already counted as over.
	case countErr == nil && !strings.EqualFold(description, "Leadership Change"):
		if status == "408" {
			p.noteExpiredPull()
		}
		p.countOff(unfilled, unusedBytes)
		if strings.EqualFold(description, "Message Size Exceeds MaxBytes") {
			p.noteLargerMessage(unusedBytes)
		}
		if status == "408" && len(p.held) == 0 && !p.spec.InOrder && !p.atLimit() {
			p.pending = 0
		}
		p.refill()
	default:
		// There are no responders, a new leader, a shutdown or new limits for pulls. The
		// check that follows a lost pull reads the consumer again.
		p.pullsEnd = time.Now().Add(askAgainAfter)
		p.tickBy(p.pullsEnd)
	}
}

// atLimit reports whether the consumer has as many unacknowledged messages as it allows, so
// that it delivers no new ones.
func (p *puller) atLimit() bool {
	return p.limits.unacknowledged > 0 && p.away+len(p.held) >= p.limits.unacknowledged
}

// startOver follows a reconnection, which the pulls and even the consumer may not have survived.
func (p *puller) startOver() {
	p.mu.Lock()
	defer p.mu.Unlock()
	p.wanted = 0
	p.refill()
}
