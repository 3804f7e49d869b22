package store

import (
	"testing"

	"github.com/nats-io/nats-server/v2/server"
)

// Block 1 has only tombstones left, and block 2 went in the moment before a kill.
func TestALimitMayRemoveABlockBehindOneThatIsKeptForItsTombstones(t *testing.T) {
	t.Parallel()
	blocks := []block{{Index: 1, First: 1, Last: 3, Tombstone: 3}, {Index: 2, First: 4, Last: 5}, {Index: 3, First: 6, Last: 9, End: 1000}}
	for discard, losses := range map[server.DiscardPolicy]int{server.DiscardOld: 0, server.DiscardNew: 1} {
		in := inspection{before: &inventory{}, old: &stream{Blocks: blocks}, now: &stream{Blocks: []block{blocks[0], blocks[2]}}}
		in.now.meta.Discard, in.now.meta.MaxBytes = discard, 1000
		in.findMissing()
		if len(in.loss.ranges) != losses {
			t.Errorf("with %v, the losses are %v", discard, in.loss.ranges)
		}
	}
}

// Block 2 was acknowledged and removed just before a kill, with the tombstone that it held.
// That cannot be so if a later block was already the last when the inventory was taken.
func TestAWorkQueueMayRemoveABlockWithItsOwnTombstones(t *testing.T) {
	t.Parallel()
	blocks := []block{{Index: 2, First: 1, Last: 2}, {Index: 3, First: 3, Last: 3}}
	for inInventory, losses := range map[int]int{0: 0, 1: 0, 2: 1} {
		in := inspection{before: &inventory{}, old: &stream{Blocks: blocks[:inInventory]}, now: &stream{Blocks: blocks[1:]}, consumers: 1}
		in.now.meta.Retention, in.now.meta.Discard = server.WorkQueuePolicy, server.DiscardNew
		in.findMissing()
		if len(in.loss.ranges) != losses {
			t.Errorf("with %d blocks in the inventory, the losses are %v", inInventory, in.loss.ranges)
		}
	}
}
