package natsclient

import (
	"errors"
	"slices"

	"github.com/nats-io/nats.go"
	"github.com/nats-io/nats.go/jetstream"
)

var notReadyCodes = []jetstream.ErrorCode{
	10005, // no suitable peers
	10008, // the cluster is not ready
	10009, // not the leader
	10118, // the stream is offline
	10119, // the consumer is offline
	10167, // too many requests
}

// IsNotReady reports whether err is JetStream's answer that it cannot serve a request now, as
// during an election. It knows both of nats.go's types of answer: a key-value watch gives the older.
func IsNotReady(err error) bool {
	if answer, ok := errors.AsType[*nats.APIError](err); ok {
		return slices.Contains(notReadyCodes, jetstream.ErrorCode(answer.ErrorCode))
	}
	answer, ok := errors.AsType[*jetstream.APIError](err)
	return ok && slices.Contains(notReadyCodes, answer.ErrorCode)
}
