package bus

import (
	"context"
	"errors"
	"maps"
	"slices"
	"strings"
	"time"
	"unicode"

	"github.com/keelson/keelson/modules/bus/internal/subjects"
)

// Message is what is published and handled. Each handler gets Data and Header of its
// own, and may keep or change them.
type Message struct {
	Subject string
	Data    []byte // goes on the wire as it is
	Header  Header
	// ID is optional. A stream stores one message for each ID and subject within its
	// DuplicateWindow.
	ID string
	// IfFirst has the message stored only if its subject has none yet. See [IfFirst]. It is
	// false in a message that is delivered.
	IfFirst bool
	// Delay, if positive, is how long the message waits before it enters its stream. See
	// [WithDelay]. It is zero in a message that is delivered.
	Delay time.Duration

	// The bus sets the rest on delivery, and publishing ignores them.

	ReplyTo  string // where a request's answer goes; see Respond
	Attempt  int    // from 1; above that, a durable message has been fetched before
	Sequence uint64 // a durable message's place in its stream

	bus *Bus
}

// Header holds a message's headers. As in NATS, keys are case-sensitive.
type Header map[string][]string

// Get returns the first value of key, or "".
func (h Header) Get(key string) string {
	if values := h[key]; len(values) > 0 {
		return values[0]
	}
	return ""
}

// Clone returns a copy that shares nothing with h, or nil if h is empty.
func (h Header) Clone() Header {
	if len(h) == 0 {
		return nil
	}
	clone := maps.Clone(h)
	for key, values := range clone {
		clone[key] = slices.Clone(values)
	}
	return clone
}

// Reserved reports whether a header belongs to the bus or the broker: Status, and
// those that begin with Nats- or Keelson-. They cannot be published, and handlers do
// not see them.
func Reserved(key string) bool {
	prefix, _, dashed := strings.Cut(key, "-")
	return key == "Status" || dashed && (strings.EqualFold(prefix, "Nats") || strings.EqualFold(prefix, "Keelson"))
}

// Size is the number of bytes in the data, the id and the headers.
func (m Message) Size() int {
	size := len(m.Data) + len(m.ID)
	if len(m.Header) > 0 {
		for key, values := range m.Header {
			for _, value := range values {
				size += len(key) + len(value)
			}
		}
	}
	return size
}

// maxIDLength bounds what a server keeps in memory to find duplicates.
const maxIDLength = 1024

// check refuses whatever NATS would refuse or silently change, on every backend.
func (m *Message) check() error {
	if err := subjects.Check(m.Subject, false); err != nil {
		return invalid("subject", m.Subject, err)
	}
	if len(m.ID) > maxIDLength {
		return invalid("message id", m.ID, errors.New("it is longer than 1024 bytes"))
	}
	if err := checkValue(m.ID); err != nil {
		return invalid("message id", m.ID, err)
	}
	if m.Delay > maxDelay {
		return invalid("delay", m.Delay.String(), errors.New("it is longer than 100 years"))
	}
	if len(m.Header) == 0 {
		return nil
	}
	for key, values := range m.Header {
		if Reserved(key) {
			return invalid("header", key, errors.New("it is reserved"))
		}
		if key == "" || strings.ContainsFunc(key, notInKey) {
			return invalid("header", key, errors.New("a key is printable ASCII without spaces or separators"))
		}
		for _, value := range values {
			if err := checkValue(value); err != nil {
				return invalid("value of header", key, err)
			}
		}
	}
	return nil
}

func notInKey(r rune) bool {
	return r <= ' ' || r > '~' || strings.ContainsRune(`"(),/:;<=>?@[\]{}`, r)
}

func checkValue(value string) error {
	if value != "" && (strings.ContainsAny(value, "\r\n") || strings.Trim(value, " \t") != value) {
		return errors.New("it has a line break, or white space at an end")
	}
	return nil
}

// maxErrorText bounds an error's text in a header or a status.
const maxErrorText = 1024

// errorText is err as a header's value, which is never empty.
func errorText(err error) string {
	text := err.Error()
	text = strings.ToValidUTF8(text[:min(len(text), maxErrorText)], "")
	text = strings.Join(strings.FieldsFunc(text, func(r rune) bool { return unicode.IsSpace(r) || unicode.IsControl(r) }), " ")
	if text == "" {
		return "error"
	}
	return text
}

// Handler handles the messages of a subscription. Nil acknowledges a durable message;
// an error or a panic has it retried, and at last made a dead letter.
//
// The context stays live when the subscription is asked to stop, so that the handler
// can finish, and ends shortly before the stop's deadline.
type Handler interface {
	Handle(ctx context.Context, m Message) error
}

// HandlerFunc adapts a function to [Handler].
type HandlerFunc func(ctx context.Context, m Message) error

// Handle calls f.
func (f HandlerFunc) Handle(ctx context.Context, m Message) error { return f(ctx, m) }

// Middleware wraps a handler. It is applied each time a subscription starts.
type Middleware func(next Handler) Handler
