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
//	9f.8.1.7.9.8.9.3.9.2.0.0.6d081884c7d659a2feaa0c55ad015
//
// three hex digits of a digest, each digit of the Unix second in which it is due, and the rest of
// the digest. A search by time then takes 4,096 steps at most, and one by id looks at a 4,096th of the schedules.
const (
	digestParts  = 256 // the values of the first token
	secondDigits = 10
)

var anySecond = strings.Repeat("*.", secondDigits)

func delayedSubject(stream, rest string) string { return delayedPrefix + stream + "." + rest }

// scheduleName is the same for the same subject and id, which lets a message be found again.
type scheduleName struct{ head, tail string }

func nameSchedule(stream, subject, id string) scheduleName {
	sum := sha256.Sum256([]byte(subject + " " + id))
	digest := fmt.Sprintf("%x", sum[:16])
	return scheduleName{delayedSubject(stream, waitingToken+digest[:2]+"."+digest[2:3]+"."), digest[3:]}
}

func (n scheduleName) subject(due time.Time) string {
	return n.head + secondTokens(due.Unix(), secondDigits) + n.tail
}

// filter matches the schedule whenever it is due.
func (n scheduleName) filter() string { return n.head + anySecond + n.tail }

// conflictKey is the same for messages that must not share a batch. The server would check the
// conditions of two schedules of one name before it stored either, and so accept both.
func conflictKey(msg *nats.Msg) string {
	return cmp.Or(msg.Header.Get(jetstream.ExpectedLastSubjSeqSubjHeader), idOf(msg))
}

// secondTokens returns the first n digits of a Unix second, each followed by a dot.
func secondTokens(second int64, n int) string {
	digits := fmt.Sprintf("%0*d", secondDigits, second)
	return strings.Join(strings.Split(digits[:n], ""), ".") + "."
}

// periods divides the seconds from from up to until into the fewest periods whose seconds have
// the same first digits. It yields those digits as tokens, and the second after each period.
func periods(from, until int64) iter.Seq2[string, int64] {
	return func(yield func(string, int64) bool) {
		for from < until {
			length, digits := int64(1), secondDigits
			for from%(10*length) == 0 && from+10*length <= until {
				length, digits = 10*length, digits-1
			}
			if !yield(secondTokens(from, digits), from+length) {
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
