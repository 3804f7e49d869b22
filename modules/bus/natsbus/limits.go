package natsbus

import (
	"cmp"
	"fmt"
	"maps"
	"slices"
	"strings"
	"time"

	"github.com/nats-io/nats.go/jetstream"

	"github.com/keelson/keelson/modules/bus"
)

const (
	defaultDuplicateWindow = 2 * time.Minute
	// maxLiftedAges bounds the values of MaxAge that a stream remembers having had.
	maxLiftedAges = 8
	// growthMargin is how long a stream must be able to go on growing before it reaches a
	// lowered size limit. The server removes messages from one that passes the limit while
	// the update is on its way.
	growthMargin = 2 * time.Second
)

// streamLimits is the part of a stream's declaration on which replicas may differ. Zero is no limit.
type streamLimits struct {
	MaxAge          time.Duration `json:"maxAge,omitzero"`
	MaxBytes        int64         `json:"maxBytes,omitzero"`
	MaxMessages     int64         `json:"maxMessages,omitzero"`
	DuplicateWindow time.Duration `json:"duplicateWindow,omitzero"` // zero is the default
	External        bool          `json:"external,omitzero"`        // the replica uses the stream, and has no say in its limits
}

func declaredLimits(c bus.StreamConfig) streamLimits {
	return streamLimits{c.MaxAge, c.MaxBytes, c.MaxMessages, c.DuplicateWindow, c.External}
}

// limitsPlan works out a stream's limits. It raises a limit as soon as this replica declares a
// looser one, and lowers it only as far as every live replica allows, and only if that is safe.
type limitsPlan struct {
	own    streamLimits
	others []streamLimits
	// unknown says why there may be replicas that are not among the others.
	unknown error
	// now and before are two readings of the stream, which show how fast it grows.
	now, before *jetstream.StreamInfo

	differences []string // between own and the result or the others, in words
}

// apply sets the limits in config, which starts as the stream's own.
func (p *limitsPlan) apply(config *jetstream.StreamConfig) {
	p.others = slices.DeleteFunc(slices.Clone(p.others), func(l streamLimits) bool { return l.External })
	config.Metadata = maps.Clone(config.Metadata)
	state, arriving := p.now.State, p.arriving()
	// A size that this replica does not declare is an operator's to set.
	if p.own.MaxMessages > 0 {
		config.MaxMsgs = choose(p, "MaxMessages", config.MaxMsgs, func(l streamLimits) int64 { return l.MaxMessages },
			func(limit int64) bool { return state.Msgs+arriving <= uint64(limit) })
	}
	if p.own.MaxBytes > 0 {
		messageSize := max(state.Bytes/max(state.Msgs, 1), 1024)
		config.MaxBytes = choose(p, "MaxBytes", config.MaxBytes, func(l streamLimits) int64 { return l.MaxBytes },
			func(limit int64) bool { return state.Bytes+arriving*messageSize <= uint64(limit) })
	}
	p.applyMaxAge(config)
	p.applyDuplicateWindow(config)
	for _, other := range p.others {
		p.compare(other)
	}
}

// arriving estimates how many messages are stored within growthMargin.
func (p *limitsPlan) arriving() uint64 {
	if p.now.State.LastSeq <= p.before.State.LastSeq {
		return 0
	}
	elapsed := max(p.now.TimeStamp.Sub(p.before.TimeStamp), time.Millisecond)
	return (p.now.State.LastSeq-p.before.State.LastSeq)*uint64(growthMargin)/uint64(elapsed) + 1
}

// choose returns the value for one limit, given the one that the stream has. safe reports
// whether the stream may be lowered to a limit.
func choose[T int64 | time.Duration](p *limitsPlan, name string, have T, declared func(streamLimits) T, safe func(T) bool) T {
	own := declared(p.own)
	if !looser(have, own) {
		if looser(own, have) {
			return own
		}
		return have
	}
	loosest := own
	for _, other := range p.others {
		if looser(declared(other), loosest) {
			loosest = declared(other)
		}
	}
	why := "a lower one would remove messages (lower it with `nats stream edit` if they may go)"
	switch {
	case p.unknown != nil:
		why = "the other replicas are not known: " + p.unknown.Error()
	case !looser(have, loosest):
		return have // compare names the replica that wants this
	case safe(loosest):
		return loosest
	}
	p.differences = append(p.differences, fmt.Sprintf("%s is %s on the server and not %s, because %s", name, describeLimit(have), describeLimit(own), why))
	return have
}

// looser reports whether limit a allows more than b. Zero or less is no limit.
func looser[T int64 | time.Duration](a, b T) bool { return b > 0 && (a <= 0 || a > b) }

func describeLimit[T int64 | time.Duration](limit T) string {
	if limit <= 0 {
		return "unlimited"
	}
	return fmt.Sprint(limit)
}

// applyMaxAge lifts an age that this replica does not declare, since it would remove messages
// that the replica expects to stay. The stream remembers each age that was lifted, so that it
// can be restored although that removes messages: they were due to go.
func (p *limitsPlan) applyMaxAge(config *jetstream.StreamConfig) {
	had, lifted := config.MaxAge, strings.Fields(config.Metadata[metadataLiftedAges])
	config.MaxAge = choose(p, "MaxAge", had, func(l streamLimits) time.Duration { return l.MaxAge }, func(age time.Duration) bool {
		return p.now.State.Msgs == 0 || p.now.TimeStamp.Sub(p.now.State.FirstTime) < age || slices.Contains(lifted, age.String())
	})
	if config.MaxAge == had {
		return
	}
	lifted = slices.DeleteFunc(lifted, func(age string) bool { return age == config.MaxAge.String() || age == had.String() })
	if looser(config.MaxAge, had) {
		lifted = append(lifted, had.String())
	}
	setMetadata(config, metadataLiftedAges, strings.Join(lifted[max(len(lifted)-maxLiftedAges, 0):], " "))
}

// applyDuplicateWindow keeps ids for as long as any live replica relies on. If none declares a
// window, the stream keeps the one that it has, unless the bus gave it that one.
func (p *limitsPlan) applyDuplicateWindow(config *jetstream.StreamConfig) {
	had := p.now.Config
	var longest time.Duration
	declared := false
	for _, l := range append([]streamLimits{p.own}, p.others...) {
		longest = max(longest, cmp.Or(l.DuplicateWindow, defaultDuplicateWindow))
		declared = declared || l.DuplicateWindow > 0
	}
	switch {
	case declared && p.unknown != nil:
		config.Duplicates = max(longest, had.Duplicates)
	case declared:
		config.Duplicates = longest
	case p.unknown == nil && had.Metadata[metadataDuplicateWindow] == had.Duplicates.String(),
		had.Duplicates == had.MaxAge && config.MaxAge != had.MaxAge: // the old age had cut it short
		config.Duplicates = 0 // the server picks its default
	}
	if config.MaxAge > 0 {
		config.Duplicates = min(config.Duplicates, config.MaxAge)
	}
	if config.Duplicates != had.Duplicates {
		setMetadata(config, metadataDuplicateWindow, "")
		if declared {
			setMetadata(config, metadataDuplicateWindow, config.Duplicates.String())
		}
	}
}

// compare notes how another replica's declaration differs from this one's.
func (p *limitsPlan) compare(other streamLimits) {
	note := func(name, theirs, ours string) {
		text := fmt.Sprintf("another replica declares %s %s, and this one %s", name, theirs, ours)
		if theirs != ours && !slices.Contains(p.differences, text) {
			p.differences = append(p.differences, text)
		}
	}
	note("MaxAge", describeLimit(other.MaxAge), describeLimit(p.own.MaxAge))
	note("MaxBytes", describeLimit(other.MaxBytes), describeLimit(p.own.MaxBytes))
	note("MaxMessages", describeLimit(other.MaxMessages), describeLimit(p.own.MaxMessages))
	note("DuplicateWindow", cmp.Or(other.DuplicateWindow, defaultDuplicateWindow).String(), cmp.Or(p.own.DuplicateWindow, defaultDuplicateWindow).String())
}

// setMetadata deletes the key if the value is empty.
func setMetadata(config *jetstream.StreamConfig, key, value string) {
	if value == "" {
		delete(config.Metadata, key)
		return
	}
	if config.Metadata == nil {
		config.Metadata = map[string]string{}
	}
	config.Metadata[key] = value
}
