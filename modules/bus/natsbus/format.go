package natsbus

import (
	"crypto/sha256"
	"fmt"
	"maps"
	"strings"
	"time"

	"github.com/nats-io/nats.go"
	"github.com/nats-io/nats.go/jetstream"

	"github.com/keelson/keelson/modules/bus"
)

// What this file names is stored on servers, so later releases must go on reading it.
const (
	// ownPrefix begins the name of each stream that one of Keelson's modules declares.
	ownPrefix = "KEELSON_"

	deadStream = "KEELSON_DEAD"
	// A dead letter's subject is deadPrefix, its stream, a dot and its consumer.
	deadPrefix = "keelson.dead."
	// Data that does not fit beside its letter's headers is stored under dataPrefix.
	dataPrefix = "keelson.dead-data."

	// The last message of a subject in triesStream is a bus.Tries.
	triesStream      = "KEELSON_TRIES"
	triesPrefix      = "keelson.tries."
	triesMaxAge      = 7 * 24 * time.Hour
	headerFailed     = "Keelson-Failed"
	headerUnfinished = "Keelson-Unfinished"
	headerLasted     = "Keelson-Lasted" // in milliseconds
	// The subject of a piece of filler is triesPrefix, its work queue, fillerToken and a number.
	// No consumer has that name.
	fillerToken = ".~reserve."

	// A page of [position]s is stored under triesPrefix, its stream, this and a number.
	positionsToken = ".~positions."

	// Under delayedPrefix and a stream's name, a delayed message's subject is waitingToken and a
	// [scheduleName] until it is due, and dueToken from then on.
	delayedStream = "KEELSON_DELAYED"
	delayedPrefix = "keelson.delayed."
	waitingToken  = "waiting."
	dueToken      = "due"
	headerDue     = "Keelson-Due"
	// The subscription that moves a stream's due messages is named relayPrefix and that stream.
	relayPrefix = "bus.delayed/"

	// The [roster] and the [changeLock] are consumers of triesStream that match no message.
	entryPrefix      = "replica-"
	lockName         = "lock"
	replayLockPrefix = "replay-"
	markerSubject    = triesPrefix + "~none"
	metadataDeclares = "keelson.declares"
	metadataHolder   = "keelson.holder"

	// metadataFormat is in the metadata of a subscription's consumer, unless format 1 created it.
	metadataFormat = "keelson.format"
	// metadataOrder is "key" in a consumer whose subscription has OrderBy.
	metadataOrder = "keelson.order"
	// metadataPosition is the last [position] that triesStream had no room for.
	metadataPosition = "keelson.position"
	// metadataDropped lists the subjects that a consumer had, and how far it had come with each.
	metadataDropped = "keelson.dropped"

	// These are in a declared stream's metadata.
	metadataLiftedAges      = "keelson.lifted-max-ages"
	metadataDuplicateWindow = "keelson.duplicate-window"

	headerSubject      = "Keelson-Subject"
	headerSubscription = "Keelson-Subscription"
	headerSequence     = "Keelson-Sequence"
	headerID           = "Keelson-Id"
	headerAttempts     = "Keelson-Attempts"
	headerCause        = "Keelson-Cause"
	headerData         = "Keelson-Data"

	// headerResent marks a second try at storing a message. At-most-once
	// subscriptions have seen the first.
	headerResent = "Keelson-Resent"
)

// consumerName writes a subscription's name in what JetStream and file systems allow.
// No two names give the same.
func consumerName(subscription string) string {
	var name strings.Builder
	for _, c := range []byte(subscription) {
		switch {
		case 'a' <= c && c <= 'z', 'A' <= c && c <= 'Z', '0' <= c && c <= '9', c == '-', c == '_':
			name.WriteByte(c)
		case c == '/':
			name.WriteByte('+')
		default:
			fmt.Fprintf(&name, "~%02X", c)
		}
	}
	if name.Len() > 200 {
		return fmt.Sprintf("%.134s~~%x", name.String(), sha256.Sum256([]byte(subscription)))
	}
	return name.String()
}

// encode shares the data and the header of m. JetStream finds duplicates by id alone,
// so the id on the wire begins with the subject.
func encode(m bus.Message) *nats.Msg {
	msg := &nats.Msg{Subject: m.Subject, Data: m.Data, Header: nats.Header(m.Header)}
	if m.IfFirst {
		msg = withHeader(msg, jetstream.ExpectedLastSubjSeqHeader, "0")
	}
	if m.ID != "" {
		return withHeader(msg, jetstream.MsgIDHeader, m.Subject+" "+m.ID)
	}
	return msg
}

// withHeader returns a copy of msg with more headers, given as keys and values.
func withHeader(msg *nats.Msg, pairs ...string) *nats.Msg {
	header := make(nats.Header, len(msg.Header)+len(pairs)/2)
	maps.Copy(header, msg.Header)
	for i := 0; i < len(pairs); i += 2 {
		header[pairs[i]] = pairs[i+1 : i+2]
	}
	return &nats.Msg{Subject: msg.Subject, Data: msg.Data, Header: header}
}

func decode(msg *nats.Msg) bus.Message {
	m := bus.Message{Subject: msg.Subject, Data: msg.Data, Header: bus.Header(msg.Header), ReplyTo: msg.Reply}
	if id := idOf(msg); id != "" {
		m.ID = strings.TrimPrefix(id, msg.Subject+" ")
	}
	return m
}

func idOf(msg *nats.Msg) string { return msg.Header.Get(jetstream.MsgIDHeader) }

// payloadSize is what a server holds against its max_payload.
func payloadSize(msg *nats.Msg) int64 {
	return int64((&nats.Msg{Header: msg.Header, Data: msg.Data}).Size())
}
