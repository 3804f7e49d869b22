package store

import (
	"math"
	"time"

	"github.com/nats-io/nats-server/v2/server"
)

// findMissing adds the sequences that the stream had and that are now in no block.
//
// After a kill the inventory is a moment old, and the server may have removed messages in
// that moment. What it could have removed is not counted, since a report that is wrong
// teaches operators to ignore reports.
func (in *inspection) findMissing() {
	if in.old == nil {
		return
	}
	highest := in.now.highest()
	in.loss.addRange(highest+1, in.old.highest()) // NATS never forgets its last sequence

	expected := in.old.Blocks
	if !in.before.Exact {
		// The messages that came after the inventory was taken count as one more block.
		first := max(in.old.highest()+1, in.now.meta.FirstSeq)
		since := block{Index: -1, First: first, Last: math.MaxUint64, FirstTime: in.before.Taken.UnixNano()}
		expected = append(expected[:len(expected):len(expected)], since)
	}
	removal := in.removal()
	for _, gap := range gaps(in.now.Blocks, highest) {
		// NATS keeps a block that has no message left if it holds tombstones, so the
		// blocks before the gap may all be empty.
		oldest := gap.first == 1 || removal.tombstone != 0
		for len(expected) > 0 && expected[0].Last < gap.first {
			expected = expected[1:]
		}
		for _, b := range expected {
			if b.First > gap.last {
				break
			}
			missing := sequences{max(gap.first, b.First), min(gap.last, b.Last)}
			if b.First != 0 && (in.before.Exact || !removal.explains(missing, b, oldest)) {
				in.loss.addRange(missing.first, missing.last)
			}
		}
	}
}

// gaps returns the sequences up to highest that lie outside the blocks.
func gaps(blocks []block, highest uint64) []sequences {
	var found []sequences
	next := uint64(1)
	for _, b := range blocks {
		if b.First > next {
			found = append(found, sequences{next, b.First - 1})
		}
		next = max(next, b.Last+1)
	}
	if next <= highest {
		found = append(found, sequences{next, highest})
	}
	return found
}

// removal is the evidence of what the server may have removed since the inventory.
type removal struct {
	*inspection
	written   bool   // something was written since, or so shortly before that its removals were still to come
	tombstone uint64 // the highest sequence that was deleted on request, or acknowledged
	bytes     int64  // in the blocks that are left
	span      uint64 // from their first sequence to their last
}

func (in *inspection) removal() removal {
	r := removal{inspection: in, tombstone: max(in.now.highestTombstone(), in.old.highestTombstone())}
	r.written = in.old.mayBeRemoving(in.before.Taken) || in.now.highest() > in.old.highest() || r.tombstone > in.old.highestTombstone()
	for _, b := range in.now.Blocks {
		i, found := findBlock(in.old.Blocks, b.Index)
		r.written = r.written || !found || b.Size > in.old.Blocks[i].Size
		r.bytes += b.End
		if b.First != 0 {
			r.span += b.Last - b.First + 1
		}
	}
	return r
}

// explains reports whether the server may have removed the missing part of block b.
// oldest says that the stream may have no message before it.
func (r removal) explains(missing sequences, b block, oldest bool) bool {
	m := r.now.meta
	_, rewritten := findBlock(r.now.Blocks, b.Index)
	switch {
	case r.indexed.lacks(missing):
		return true // it was purged
	case m.removesByTime(), oldest && m.MaxAge > 0 && time.Since(time.Unix(0, b.FirstTime)) >= m.MaxAge:
		return true
	case rewritten && (r.tombstone != 0 || m.removesOnWrite()):
		return true // NATS compacts a block in which messages have been removed
	case m.Retention != server.LimitsPolicy && r.consumers > 0 && r.mayAllBeAcknowledged(missing):
		return true // the acknowledgement that empties a block leaves no tombstone
	case m.Retention != server.LimitsPolicy && r.consumers > 0 && r.written && (r.delivered >= missing.first || r.tombstonesMayBeGone(b)):
		return true // and a consumer's state is saved only a moment after its deliveries
	case oldest && m.Discard == server.DiscardOld && (m.MaxBytes > 0 && r.bytes+b.End >= m.MaxBytes/2 || m.MaxMsgs > 0 && r.span >= uint64(m.MaxMsgs)):
		return true // the stream is at a limit, at which the oldest messages go
	default:
		return r.written && (r.tombstone >= missing.first || m.removesOnWrite())
	}
}

// mayAllBeAcknowledged reports whether consumers may have come to the end of the missing messages.
// Their states lag, but each acknowledgement before the last has left a tombstone.
func (r removal) mayAllBeAcknowledged(missing sequences) bool {
	return max(r.delivered, r.tombstone+1) >= missing.last || missing.first == missing.last
}

// tombstonesMayBeGone reports whether acknowledgements since the inventory may have left no
// trace of b's messages. Their tombstones go in the stream's last block, and are removed with it.
func (r removal) tombstonesMayBeGone(b block) bool {
	if b.Index < 0 { // its messages came after the inventory
		return true
	}
	_, kept := findBlock(r.now.Blocks, r.old.Blocks[len(r.old.Blocks)-1].Index)
	return !kept
}

// removesByTime reports whether a message anywhere in the stream may expire.
func (m meta) removesByTime() bool { return m.AllowMsgTTL || m.AllowMsgSchedules }

// removesOnWrite reports whether storing one message may remove or skip others anywhere
// in the stream, and leave no tombstone.
func (m meta) removesOnWrite() bool {
	return m.MaxMsgsPer > 0 || m.AllowRollup || m.Retention == server.InterestPolicy || m.skipsSequences()
}

// skipsSequences reports whether the stream's sequence may move on with nothing written.
func (m meta) skipsSequences() bool {
	return m.Mirror != nil || m.PersistMode == server.AsyncPersistMode
}
