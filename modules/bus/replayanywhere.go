package bus

import (
	"context"
	"crypto/rand"
	"errors"
	"fmt"
	"strconv"
	"sync"
	"time"

	"go.uber.org/zap"

	"github.com/keelson/keelson/lifecycle"
)

// An operator's replay may reach a replica that does not have the subscription, as when tenants
// are spread over the fleet. So a replica whose subscriptions have dead letters listens for the
// others. They ask all such replicas who has a letter's subscription, and then ask the first that
// answers to replay it, which keeps two from doing so. Both requests hold the letter's number.
const (
	replaySubjects = "keelson.replay.*"
	whoHasSubject  = "keelson.replay.who"
	// forwardedReplayLimit bounds the handler of a forwarded replay, since its caller cannot be seen to leave.
	forwardedReplayLimit = 5 * time.Minute
)

// replayAnywhere is Replay, by another replica if this one does not have the subscription.
func (b *Bus) replayAnywhere(ctx context.Context, letter DeadLetter) error {
	if b.table.find(letter.Subscription) != nil {
		return b.Replay(ctx, letter)
	}
	number := strconv.AppendUint(nil, letter.Number, 10)
	replica, err := b.findReplayer(ctx, number)
	if err == nil {
		limited, cancel := context.WithTimeout(ctx, forwardedReplayLimit)
		defer cancel()
		_, err = b.Request(limited, replica, number)
	}
	if err != nil {
		return withName(letter.Subscription, fmt.Errorf("replaying dead letter %d on another replica: %w", letter.Number, err))
	}
	b.countLetter(letter.Subscription, -1)
	return nil
}

// findReplayer returns the subject of a replica that can replay the letter. It asks for a while,
// because a replica begins to listen only at its next count of the dead letters.
func (b *Bus) findReplayer(ctx context.Context, number []byte) (subject string, err error) {
	const tries, spacing = 6, recountEvery / 2
	for range tries {
		try, cancel := context.WithTimeout(ctx, spacing)
		answer, err := b.Request(try, whoHasSubject, number)
		if errors.Is(err, ErrNoResponders) {
			<-try.Done()
		}
		unanswered := err != nil && try.Err() != nil && ctx.Err() == nil
		cancel()
		if !unanswered {
			return string(answer.Data), err
		}
	}
	return "", fmt.Errorf("no replica has the subscription: %w", errNoSubscription)
}

// replayServer answers the other replicas. The goroutine that counts the dead letters owns it.
type replayServer struct {
	bus       *Bus
	subject   string // on which this replica is asked to replay
	stop      context.CancelFunc
	ended     chan struct{}
	forbidden bool // the broker does not let this user listen
}

func newReplayServer(b *Bus) *replayServer {
	return &replayServer{bus: b, subject: "keelson.replay." + rand.Text()}
}

// setListening starts or stops the listening. It starts again if an outage has ended it.
func (r *replayServer) setListening(ctx context.Context, wanted bool) {
	if r.stop != nil && (!wanted || isClosed(r.ended)) {
		r.stop()
		<-r.ended
		r.stop = nil
	}
	if !wanted || r.stop != nil || r.forbidden {
		return
	}
	listening, stop := context.WithCancel(ctx)
	listener, err := r.bus.Listen(listening, replaySubjects)
	if err != nil {
		stop()
		r.forbidden = !errors.Is(err, lifecycle.ErrUnavailable) && ctx.Err() == nil
		if r.forbidden {
			r.bus.log.Warn("other replicas cannot have this one replay its dead letters", zap.Error(err))
		}
		return
	}
	r.stop, r.ended = stop, make(chan struct{})
	go func() {
		defer close(r.ended)
		r.serve(listening, ctx, listener)
	}()
}

// serve answers until listening ends. Replays that have begun go on within running.
func (r *replayServer) serve(listening, running context.Context, listener *Listener) {
	var replays sync.WaitGroup
	defer replays.Wait()
	defer listener.Close()
	for {
		m, err := listener.Next(listening)
		if err != nil {
			return
		}
		if m.Subject == whoHasSubject || m.Subject == r.subject {
			replays.Go(func() { r.answer(running, m) })
		}
	}
}

// answer ignores the errors of its answers: the replica that asked then runs out of time, and says so.
func (r *replayServer) answer(ctx context.Context, request Message) {
	ctx, cancel := context.WithTimeout(ctx, forwardedReplayLimit)
	defer cancel()
	var letter DeadLetter
	number, err := parseLetterNumber(string(request.Data))
	if err == nil {
		letter, err = r.bus.storedLetter(ctx, number)
	}
	if request.Subject == whoHasSubject {
		if err == nil && r.bus.table.find(letter.Subscription) != nil {
			_ = request.Respond(ctx, []byte(r.subject))
		}
		return
	}
	if err == nil {
		err = r.bus.Replay(ctx, letter)
	}
	_ = request.respond(ctx, Message{Subject: request.ReplyTo}, err)
}
