package natsclient

import (
	"errors"

	"github.com/nats-io/nats.go/jetstream"
)

// IsSequenceConflict reports whether err refuses a conditional publish, or an update of a key,
// because the last sequence was not the expected one. A replicated stream has a second error
// code for that, which it gives while another write to the subject is under way.
func IsSequenceConflict(err error) bool {
	const codeWhileReplicating jetstream.ErrorCode = 10164
	apiErr, ok := errors.AsType[*jetstream.APIError](err)
	return ok && (apiErr.ErrorCode == jetstream.JSErrCodeStreamWrongLastSequence || apiErr.ErrorCode == codeWhileReplicating)
}
