package natsbus

import (
	"cmp"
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

	"github.com/keelson/keelson/lifecycle"
	"github.com/keelson/keelson/modules/bus"
)

const (
	// lookAhead is how much work a puller fetches before its handlers need it.
	lookAhead = 100 * time.Millisecond
	// mostPulledBytes bounds one pull, and no other is sent while as much is held.
	mostPulledBytes = 8 << 20
	// While messages flow, pulls last only this long, so that a stop can wait them out.
	busyExpiry = 250 * time.Millisecond
	// lapseMargin is how late the end of a pull may be before the pull counts as lost.
	lapseMargin = 2 * time.Second
)

// puller is the feed of a durable subscription. nats.go's own Consume fetches a fixed
// number ahead, whose deadlines run while they wait: a slow process then hoards work and
// has it redelivered. A puller sizes its window to its handlers' pace, keeps alive all
// that it holds, and hands back what it has not begun.
type puller struct {
	*intake
	spec  bus.Spec
	owner context.Context // of the subscriber's generation
	next  string          // the subject of pulls
	lag   atomic.Int64
	// clustered says that messages may pass through other servers on their way.
	clustered bool

	mu        sync.Mutex // guards the rest, and the claims
	held      map[place]*claim
	heldBytes int
	working   int           // of the held, those that have begun
	pending   uint64        // what the server has yet to deliver
	learned   time.Time     // when pending was last known
	away      int           // delivered, unacknowledged and not held: awaiting a retry, or elsewhere
	checked   time.Time     // when the server last said how many those are
	window    int           // how many may be held or wanted
	pace      time.Duration // of one handler's call, on average
	wanted    int           // asked for, and not yet come
	lapse     time.Time     // when every pull that was sent is over
	lastCame  time.Time
	unwanted  chan struct{} // if set, is closed when nothing is wanted
	lastAcked string
	timer     *time.Timer
	due       time.Time

	checking, stopped, closed bool
}

var errDeleted = errors.New("its consumer was deleted on the server")

func (c *conn) pull(ctx context.Context, spec bus.Spec, inbox *bus.Inbox) (bus.Feed, error) {
	info, err := c.declareConsumer(ctx, spec)
	if err != nil {
		return nil, err
	}
	p := &puller{
		intake: &intake{conn: c, inbox: inbox}, spec: spec, owner: ctx,
		held: map[place]*claim{}, pending: info.NumPending, away: info.NumAckPending, clustered: info.Cluster != nil,
	}
	p.window, p.resumed = p.leastWindow(), p.startOver
	err = c.use(ctx, func(l *link) error {
		p.next = apiPrefix(l.JetStream) + "CONSUMER.MSG.NEXT." + spec.Stream + "." + info.Name
		return p.open(l, l.NATS.NewInbox(), "", p.receive)
	})
	if err != nil {
		return nil, err
	}
	p.mu.Lock()
	p.timer, p.due = time.AfterFunc(p.expiry(), p.tick), time.Now().Add(p.expiry())
	p.refill()
	p.mu.Unlock()
	c.track(p.intake)
	return p, nil
}

func apiPrefix(js jetstream.JetStream) string {
	o := js.Options()
	if o.Domain != "" {
		return "$JS." + o.Domain + ".API."
	}
	return strings.TrimSuffix(cmp.Or(o.APIPrefix, jetstream.DefaultAPIPrefix), ".") + "."
}

// leastWindow lets concurrent handlers find work while some keys are busy.
func (p *puller) leastWindow() int { return min(2*p.spec.Concurrency-1, p.spec.Prefetch) }

// expiry is how long a pull lasts, and so how long the loss of one can go unseen. It
// grows with the number of feeds, to bound their idle traffic.
func (p *puller) expiry() time.Duration {
	return min(max(time.Duration(p.conn.feedCount.Load())*10*time.Millisecond, 4*time.Second), 30*time.Second)
}

// refill follows every change. It sends a pull once half the window is free.
func (p *puller) refill() {
	p.lag.Store(int64(p.pending) + int64(p.away+len(p.held)-p.working))
	if p.unwanted != nil && p.wanted == 0 {
		close(p.unwanted)
		p.unwanted = nil
	}
	if p.stopped || 2*p.free() < p.window || p.heldBytes >= mostPulledBytes || !p.nc.IsConnected() {
		return
	}
	now, expiry := time.Now(), busyExpiry
	if now.Sub(p.lastCame) >= busyExpiry {
		expiry, p.window = p.expiry(), p.leastWindow()
	}
	free := p.free()
	if free <= 0 {
		return
	}
	if lapse := now.Add(expiry + lapseMargin); lapse.After(p.lapse) || p.wanted == 0 {
		p.lapse = lapse
	}
	p.wanted += free
	p.wakeBy(p.lapse)
	request := fmt.Appendf(nil, `{"batch":%d,"expires":%d,"max_bytes":%d}`, free, expiry, max(mostPulledBytes, 2*p.nc.MaxPayload()))
	_ = p.nc.PublishRequest(p.next, p.sub.Subject, request) // tick finds a pull that was lost
}

func (p *puller) free() int { return p.window - len(p.held) - p.wanted }

func (p *puller) receive(msg *nats.Msg) {
	if msg.Reply == "" {
		p.receiveStatus(msg.Header)
		return
	}
	meta, err := msg.Metadata()
	if err != nil {
		return // not from JetStream
	}
	now := time.Now()
	c := &claim{puller: p, place: place{meta.Sequence.Stream, meta.Timestamp.UnixNano()}, msg: msg, attempt: int(meta.NumDelivered), touched: now}
	m := decode(msg)
	m.ReplyTo, m.Attempt, m.Sequence = "", c.attempt, c.sequence

	p.mu.Lock()
	defer p.mu.Unlock()
	p.wanted, p.pending, p.learned, p.lastCame = max(p.wanted-1, 0), meta.NumPending, now, now
	// After an outage, the server may send again what is still held here.
	if p.held[c.place] == nil && !p.closed {
		p.held[c.place], p.heldBytes = c, p.heldBytes+len(msg.Data)
		if c.attempt > 1 {
			p.away = max(p.away-1, 0)
		}
		p.wakeBy(now.Add(p.touchEvery()))
		p.inbox.Put(m, c)
	}
	p.refill()
}

// receiveStatus handles the end of a pull.
func (p *puller) receiveStatus(header nats.Header) {
	status, description := header.Get("Status"), header.Get("Description")
	unfilled, err := strconv.Atoi(header.Get("Nats-Pending-Messages"))
	switch {
	case strings.EqualFold(description, "Consumer Deleted"):
		p.inbox.Fail(errDeleted)
	case err == nil && !strings.EqualFold(description, "Leadership Change"):
		p.mu.Lock()
		defer p.mu.Unlock()
		if p.wanted = max(p.wanted-unfilled, 0); status == "408" && len(p.held) == 0 && !p.spec.InOrder {
			p.pending = 0
		}
		p.refill()
	case status == "400", strings.HasPrefix(description, "Exceeded MaxRequest"):
		p.inbox.Fail(fmt.Errorf("the server refuses its pulls: %s", description))
	default: // no responders, a new leader or a shutdown: ask again shortly
		p.mu.Lock()
		defer p.mu.Unlock()
		p.lapse = time.Now().Add(200 * time.Millisecond)
		p.wakeBy(p.lapse)
	}
}

// startOver follows a reconnection, which the pulls and even the consumer may not have survived.
func (p *puller) startOver() {
	p.mu.Lock()
	defer p.mu.Unlock()
	p.wanted = 0
	p.refill()
}

func (p *puller) touchEvery() time.Duration { return min(p.spec.AckWait/4, time.Second) }

func (p *puller) wakeBy(t time.Time) {
	if !p.closed && t.Before(p.due) {
		p.due = t
		p.timer.Reset(time.Until(t))
	}
}

// tick keeps the held messages alive, and looks into a silence.
func (p *puller) tick() {
	now := time.Now()
	p.mu.Lock()
	defer p.mu.Unlock()
	if p.closed || lifecycle.Ended(p.owner) {
		return
	}
	link := p.conn.client.State() // perhaps a later connection than p's
	for _, c := range p.held {
		if now.Sub(c.touched) >= p.spec.AckWait/4 && link.Err == nil && link.Conn.NATS.Publish(c.msg.Reply, []byte("+WPI")) == nil {
			c.touched = now
		}
	}
	lost := p.wanted > 0 && !now.Before(p.lapse)
	stale := p.wanted == 0 && now.Sub(p.learned) > p.expiry()/2 || p.away > 0 && now.Sub(p.checked) > p.expiry()/2
	if (lost || stale) && !p.checking && !p.stopped && p.nc.IsConnected() {
		p.checking = true
		go p.check(lost)
	}
	p.due = now.Add(p.expiry())
	p.timer.Reset(p.expiry())
	if len(p.held) > 0 || p.wanted > 0 && !now.Before(p.lapse) {
		p.wakeBy(now.Add(p.touchEvery()))
	} else if p.wanted > 0 {
		p.wakeBy(p.lapse)
	}
}

// check asks the server whether the consumer is still there, and how far behind it is.
func (p *puller) check(pullsLost bool) {
	var consumer jetstream.Consumer
	err := p.conn.try(p.owner, tryLimit, func(ctx context.Context, l *link) (err error) {
		consumer, err = l.JetStream.Consumer(ctx, p.spec.Stream, consumerName(p.spec.Name))
		return err
	})
	if gone(err) {
		p.inbox.Fail(errDeleted)
	}
	p.mu.Lock()
	defer p.mu.Unlock()
	if p.checking = false; err == nil {
		info, now := consumer.CachedInfo(), time.Now()
		p.pending, p.learned = info.NumPending, now
		p.away, p.checked = max(info.NumAckPending-len(p.held), 0), now
	}
	if pullsLost && !time.Now().Before(p.lapse) {
		p.wanted = 0
	}
	p.refill()
}

func (p *puller) Lag() int64 { return p.lag.Load() }
