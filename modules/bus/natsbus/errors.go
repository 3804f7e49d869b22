package natsbus

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"
	"time"

	"github.com/nats-io/nats.go"
	"github.com/nats-io/nats.go/jetstream"

	"github.com/keelson/keelson/lifecycle"
	"github.com/keelson/keelson/modules/bus"
	"github.com/keelson/keelson/modules/natsclient"
)

// JetStream's error codes that nats.go does not name.
const (
	codeAccountFull         jetstream.ErrorCode = 10002
	codeNoPeers             jetstream.ErrorCode = 10005
	codeNotLeader           jetstream.ErrorCode = 10009
	codeServerFull          jetstream.ErrorCode = 10023
	codeInvalidJSON         jetstream.ErrorCode = 10025
	codeStreamLimit         jetstream.ErrorCode = 10027
	codeStorageFull         jetstream.ErrorCode = 10047
	codeInvalidStreamConfig jetstream.ErrorCode = 10052
	codeMessageTooLarge     jetstream.ErrorCode = 10054
	codeSubjectHasMessage   jetstream.ErrorCode = 10071
	codeStoreFailed         jetstream.ErrorCode = 10077
	codeHeadersTooLarge     jetstream.ErrorCode = 10097
	codeWorkQueueOverlap    jetstream.ErrorCode = 10100
	codeMaxBytesRequired    jetstream.ErrorCode = 10113
	codeAckPendingLimit     jetstream.ErrorCode = 10121
	codeDuplicateUnsure     jetstream.ErrorCode = 10158
	codeSubjectBusy         jetstream.ErrorCode = 10164
)

// errBeingCreated is for a cluster that refuses to create a stream or consumer because another
// replica just has, and does not find it yet.
var errBeingCreated = errors.New("it is still being created")

// apiError returns JetStream's own answer, or nil if err is not one.
func apiError(err error) *jetstream.APIError {
	answer, _ := errors.AsType[*jetstream.APIError](err)
	return answer
}

func hasCode(err error, codes ...jetstream.ErrorCode) bool {
	answer := apiError(err)
	return answer != nil && slices.Contains(codes, answer.ErrorCode)
}

// noResponders reports whether a request reached nobody.
func noResponders(err error) bool {
	return errors.Is(err, nats.ErrNoResponders) || errors.Is(err, jetstream.ErrNoStreamResponse)
}

// unanswered reports whether a request may have taken effect, though no answer came.
func unanswered(err error) bool {
	return disconnected(err) || isAny(err, context.DeadlineExceeded, context.Canceled, nats.ErrTimeout)
}

func disconnected(err error) bool {
	return isAny(err, natsclient.ErrDisconnected, nats.ErrDisconnected, nats.ErrReconnectBufExceeded,
		nats.ErrConnectionClosed, nats.ErrConnectionDraining, nats.ErrConnectionReconnecting)
}

func isAny(err error, causes ...error) bool {
	return err != nil && slices.ContainsFunc(causes, func(cause error) bool { return errors.Is(err, cause) })
}

// temporary reports whether err may pass by itself, as in an election.
func temporary(err error) bool {
	answer := apiError(err)
	if answer == nil {
		return noResponders(err) || unanswered(err) || errors.Is(err, errBeingCreated)
	}
	switch answer.ErrorCode {
	case codeDuplicateUnsure, codeSubjectBusy:
		return true
	case codeSubjectHasMessage: // it gives the sequence 0 if it failed to read the subject's last
		return strings.HasSuffix(answer.Description, ": 0")
	}
	return natsclient.IsNotReady(err)
}

// classify adds the bus's own name for err.
func classify(err error) error {
	answer := apiError(err)
	switch {
	case err == nil, errors.Is(err, lifecycle.ErrUnavailable), errors.Is(err, context.Canceled):
	case temporary(err):
		return fmt.Errorf("the broker is %w: %w", lifecycle.ErrUnavailable, err)
	case answer == nil:
	case answer.ErrorCode == codeSubjectHasMessage:
		return bus.ErrExists
	case answer.ErrorCode == codeMessageTooLarge, answer.ErrorCode == codeHeadersTooLarge:
		return fmt.Errorf("%w: %w", bus.ErrTooLarge, err)
	case answer.ErrorCode == codeAccountFull, answer.ErrorCode == codeServerFull,
		answer.ErrorCode == codeStoreFailed && strings.HasPrefix(answer.Description, "maximum"):
		return fmt.Errorf("the stream is %w: %w", bus.ErrFull, err)
	}
	return err
}

// backOff waits after the nth failure, and reports whether ctx is still live.
func backOff(ctx context.Context, n int) bool {
	return sleep(ctx, lifecycle.Policy{Initial: 20 * time.Millisecond, Max: 500 * time.Millisecond}.Delay(n))
}

// sleep reports whether ctx is still live after d.
func sleep(ctx context.Context, d time.Duration) bool {
	select {
	case <-time.After(d):
		return ctx.Err() == nil
	case <-ctx.Done():
		return false
	}
}

// gaveUp is the error of a call whose context ended while it was trying again.
func gaveUp(ctx context.Context, last error) error {
	if errors.Is(last, ctx.Err()) {
		return classify(last)
	}
	return classify(fmt.Errorf("%w (after: %v)", ctx.Err(), last)) //nolint:errorlint // only the first says how it ended
}
