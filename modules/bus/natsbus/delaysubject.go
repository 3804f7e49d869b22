package natsbus

import (
	"cmp"
	"crypto/sha256"
	"fmt"
	"iter"
	"strings"
	"time"

	"github.com/nats-io/nats.go"
	"github.com/nats-io/nats.go/jetstream"
)

// A schedule must be found both by its message's subject and id, and by its time, among millions.
// The server's one index is a tree of subjects, in which a wildcard costs a step for each branch.
// So after waitingToken, a schedule's subject has
//
//	9f.06.0.4.4.9.7.3.5.9.0.0.d081884c7d659a2feaa0c55ad015
//
// 14 bits of a digest, each digit of the tick in which it is due, and the rest of the digest. A
// search by time then takes 16,384 steps at most, and one by id looks at a 16,384th of the
// schedules. More bits would make each publish cheaper, and each search by time dearer.
const (
	digestParts = 256 // the values of the first token
	tickSeconds = 4
	tickDigits  = 10
)

var anyTick = strings.Repeat("*.", tickDigits)

func tickOf(t time.Time) int64 { return t.Unix() / tickSeconds }

func delayedSubject(stream, rest string) string { return delayedPrefix + stream + "." + rest }

// scheduleName is the same for the same subject and id, which lets a message be found again.
type scheduleName struct{ head, tail string }

func nameSchedule(stream, subject, id string) scheduleName {
	sum := sha256.Sum256([]byte(subject + " " + id))
	head := fmt.Sprintf("%s%02x.%02x.", waitingToken, sum[0], sum[1]%64)
	return scheduleName{delayedSubject(stream, head), fmt.Sprintf("%x", sum[2:16])}
}

func (n scheduleName) subject(due time.Time) string {
	return n.head + tickTokens(tickOf(due), tickDigits) + n.tail
}

// filter matches the schedule whenever it is due.
func (n scheduleName) filter() string { return n.head + anyTick + n.tail }

// conflictKey is the same for messages that must not share a batch. The server would check the
// conditions of two schedules of one name before it stored either, and so accept both.
func conflictKey(msg *nats.Msg) string {
	return cmp.Or(msg.Header.Get(jetstream.ExpectedLastSubjSeqSubjHeader), idOf(msg))
}

// tickTokens returns the first n digits of a tick, each followed by a dot.
func tickTokens(tick int64, n int) string {
	digits := fmt.Sprintf("%0*d", tickDigits, tick)
	return strings.Join(strings.Split(digits[:n], ""), ".") + "."
}

// periods divides the ticks from from up to until into the fewest periods whose ticks have
// the same first digits. It yields those digits as tokens, and the tick after each period.
func periods(from, until int64) iter.Seq2[string, int64] {
	return func(yield func(string, int64) bool) {
		for from < until {
			length, digits := int64(1), tickDigits
			for from%(10*length) == 0 && from+10*length <= until {
				length, digits = 10*length, digits-1
			}
			if !yield(tickTokens(from, digits), from+length) {
				return
			}
			from += length
		}
	}
}

// periodFilter matches the schedules of a period whose first token matches part.
func periodFilter(stream, part, period string) string {
	return delayedSubject(stream, waitingToken+part+".*."+period+">")
}
