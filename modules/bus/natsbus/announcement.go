package natsbus

import (
	"cmp"
	"crypto/sha256"
	"encoding/json"
	"fmt"
	"maps"
	"slices"
	"strings"
	"time"

	"github.com/keelson/keelson/modules/bus"
)

const (
	// maxAnnounced keeps an announcement within the 128 KiB that a consumer's metadata may have.
	maxAnnounced = 100 << 10
	// wholeStream is the name of a declaration that stands for all of a stream's subscriptions.
	wholeStream = "*"
)

// announcement is what a replica tells the others through the [roster].
//
// It always has the streams. It has a subscription only while some replica asks about that
// name, which one does when it finds the consumer, or another's declaration, different from
// its own. The others then answer with theirs. So the roster stays small and unchanged
// however many subscriptions come and go, as long as the replicas agree.
type announcement struct {
	Streams       map[string]streamLimits `json:"streams"`
	Subscriptions []declaration           `json:"subscriptions,omitzero"`

	byName map[declarationKey]declaration
	// These are set only in this replica's own.
	encoded, digest string
	streamDigests   map[string]string // of all its subscriptions to each stream, if anything is asked
}

// declaration is a subscription as one replica has it. The members of a set share one.
type declaration struct {
	declarationKey
	// Subject is the subject of a plain subscription. For a set it is the members' subject
	// with "{key}" for the key, and for anything less regular it is a digest.
	Subject string        `json:"subject"`
	InOrder bool          `json:"inOrder,omitzero"`
	OrderBy bool          `json:"orderBy,omitzero"`
	AckWait time.Duration `json:"ackWait"`
	Asks    bool          `json:"asks,omitzero"`
}

type declarationKey struct {
	Stream string `json:"stream"`
	Name   string `json:"name"` // a subscription's, "<set>/*", or wholeStream
}

func declarationOf(spec bus.Spec) declaration {
	d := declaration{declarationKey: declarationKey{spec.Stream, spec.Name}, Subject: spec.Subject, InOrder: spec.InOrder, OrderBy: spec.OrderBy, AckWait: spec.AckWait}
	if set, key, inSet := strings.Cut(spec.Name, "/"); inSet {
		// A key may also occur in the fixed part of the subject. A whole token is the likelier one.
		at := strings.LastIndex("."+spec.Subject+".", "."+key+".")
		if at < 0 {
			at = strings.LastIndex(spec.Subject, key)
		}
		if at >= 0 {
			d.Subject = spec.Subject[:at] + "{key}" + spec.Subject[at+len(key):]
		}
		d.Name = set + "/*"
	}
	return d
}

// declared is the subscription as this replica announces it.
func (m *consumer) declared() declaration {
	d := m.given
	if d.OrderBy && m.conn.leases.refused.Load() {
		d.InOrder, d.OrderBy = true, false
	}
	return d
}

func (d declaration) order() order {
	switch {
	case d.InOrder:
		return totalOrder
	case d.OrderBy:
		return keyOrder
	}
	return noOrder
}

func (d declaration) isPlain() bool { return !strings.HasSuffix(d.Name, "*") }

func (d declaration) agreesWith(other declaration) bool {
	d.Asks = other.Asks
	return d == other
}

// announce returns what this replica has to say, given what the others have said.
func (c *conn) announce(view *rosterView) *announcement {
	own := &announcement{Streams: map[string]streamLimits{}}
	for _, config := range c.Streams {
		own.Streams[config.Name] = declaredLimits(config)
	}
	consumers := c.openConsumers()
	if slices.ContainsFunc(consumers, func(m *consumer) bool { return m.asks.Load() || view.asksAbout(m.given.declarationKey) }) {
		own.addSubscriptions(consumers, view)
	}
	own.encode()
	if len(own.encoded) > maxAnnounced {
		own.summarize()
		own.encode()
	}
	own.index()
	return own
}

func (a *announcement) addSubscriptions(consumers []*consumer, view *rosterView) {
	groups := map[declarationKey][]*consumer{}
	for _, m := range consumers {
		groups[m.given.declarationKey] = append(groups[m.given.declarationKey], m)
	}
	keys := slices.SortedFunc(maps.Keys(groups), func(a, b declarationKey) int {
		return cmp.Or(cmp.Compare(a.Stream, b.Stream), cmp.Compare(a.Name, b.Name))
	})
	byStream := map[string][]declaration{}
	for _, key := range keys {
		d := combine(groups[key])
		if d.Asks || view.asksAbout(key) {
			a.Subscriptions = append(a.Subscriptions, d)
		}
		d.Asks = false
		byStream[key.Stream] = append(byStream[key.Stream], d)
	}
	a.streamDigests = map[string]string{}
	for stream, all := range byStream {
		a.streamDigests[stream] = digestOf(asJSON(all))
	}
}

// combine returns the one declaration of consumers that share its name.
func combine(members []*consumer) declaration {
	d := members[0].declared()
	subjects := map[string]bool{}
	for _, m := range members {
		subjects[m.declared().Subject] = true
		d.InOrder = d.InOrder || m.declared().InOrder
		d.OrderBy = d.OrderBy || m.declared().OrderBy
		d.AckWait = max(d.AckWait, m.declared().AckWait)
		d.Asks = d.Asks || m.asks.Load()
	}
	if len(subjects) > 1 {
		// The space keeps this from being read as a subject.
		d.Subject = "various subjects " + digestOf(asJSON(slices.Sorted(maps.Keys(subjects))))
	}
	return d
}

// summarize replaces the subscriptions with one declaration for each stream. Replicas of the
// same version still find that they agree, and any other keeps whatever the consumers have.
func (a *announcement) summarize() {
	asks := map[string]bool{}
	for _, d := range a.Subscriptions {
		asks[d.Stream] = asks[d.Stream] || d.Asks
	}
	a.Subscriptions = nil
	for _, stream := range slices.Sorted(maps.Keys(asks)) {
		a.Subscriptions = append(a.Subscriptions, declaration{declarationKey: declarationKey{stream, wholeStream}, Subject: a.streamDigests[stream], Asks: asks[stream]})
	}
}

func (a *announcement) encode() {
	a.encoded = asJSON(a)
	a.digest = digestOf(a.encoded)
}

func (a *announcement) index() {
	a.byName = map[declarationKey]declaration{}
	for _, d := range a.Subscriptions {
		a.byName[d.declarationKey] = d
	}
}

// find returns the declaration that has this name, or else the one for its whole stream.
func (a *announcement) find(key declarationKey) (declaration, bool) {
	d, found := a.byName[key]
	if !found {
		d, found = a.byName[declarationKey{key.Stream, wholeStream}]
	}
	return d, found
}

// asksAbout reports whether another replica wants to hear of this name.
func (v *rosterView) asksAbout(key declarationKey) bool {
	return slices.ContainsFunc(v.others, func(other *announcement) bool {
		d, _ := other.find(key)
		return d.Asks
	})
}

// limitsFor returns what the other replicas that use a stream declare for it.
func (v *rosterView) limitsFor(stream string) []streamLimits {
	var all []streamLimits
	for _, other := range v.others {
		if limits, uses := other.Streams[stream]; uses {
			all = append(all, limits)
		}
	}
	return all
}

// asJSON is for values that cannot fail to encode.
func asJSON(value any) string {
	encoded, _ := json.Marshal(value) //nolint:errchkjson // see above
	return string(encoded)
}

func digestOf(text string) string {
	sum := sha256.Sum256([]byte(text))
	return fmt.Sprintf("%x", sum[:12])
}
