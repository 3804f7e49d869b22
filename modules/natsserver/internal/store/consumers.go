package store

import (
	"encoding/binary"
	"fmt"
	"hash/crc32"
	"maps"
	"path/filepath"
	"slices"
	"time"
)

// readConsumers notes the consumers whose files are damaged. Their repair removes those
// files: a consumer that repeats messages is better than one that skips some.
func (in *inspection) readConsumers() error {
	s, name := in.store, in.now.streamName
	consumers, err := subdirectories(s.consumerDir(name, ""))
	if err != nil {
		return err
	}
	var sums map[string]uint32
	if in.old != nil {
		sums = in.old.Consumers
	}
	for _, consumer := range slices.Sorted(maps.Keys(sums)) {
		if _, found := slices.BinarySearch(consumers, consumer); !found {
			in.loss.addFiles(fmt.Sprintf("consumer %s is gone, and with it the record of what it has handled", consumer))
		}
	}
	in.consumers = len(consumers)
	for _, consumer := range consumers {
		dir := s.consumerDir(name, consumer)
		state, err := readIfExists(filepath.Join(dir, stateFile))
		if err != nil {
			return err
		}
		matches, err := s.checkSum(dir, name.Stream+"/"+consumer)
		if err != nil {
			return err
		}
		// With no state, it is one that was being created or deleted, or has handled nothing.
		if !matches && state != nil {
			in.noteDamagedConsumer(consumer, "the settings of consumer %s are damaged, so it must be created again", metaFile, sumFile)
		}
		sum, recorded := sums[consumer]
		delivered, wellFormed := lastDelivered(state)
		changed := recorded && sum != crc32.ChecksumIEEE(state) && !in.savedLate(dir)
		switch {
		case changed, in.changedAtRest(consumer, dir, state), state != nil && !wellFormed && s.tested:
			in.noteDamagedConsumer(consumer, "the state of consumer %s is damaged, so it starts over", stateFile)
		case delivered > max(in.now.highest(), in.oldHighest()) && !in.now.meta.skipsSequences():
			// Either the state is wrong, or the stream's end was lost.
			in.noteDamagedConsumer(consumer, "consumer %s was given messages that the stream does not have, so it starts over", stateFile)
			in.loss.problems[len(in.loss.problems)-1] += fmt.Sprintf(" (%v)", sequences{in.now.highest() + 1, delivered})
		default:
			in.delivered = max(in.delivered, delivered)
		}
	}
	return nil
}

// savedLate reports whether the server replaced a consumer's state as the inventory was
// taken. On a slow disk its shutdown does not wait for a write that is under way.
func (in *inspection) savedLate(dir string) bool {
	saved := modTime(filepath.Join(dir, stateFile))
	return time.Unix(0, saved).Sub(in.before.Taken).Abs() < time.Minute && saved <= modTime(dir)
}

func (in *inspection) noteDamagedConsumer(consumer, format string, files ...string) {
	for i, file := range files {
		files[i] = filepath.Join("obs", consumer, file)
		in.repairs = append(in.repairs, func() error {
			return removeIfExists(filepath.Join(in.store.streamDir(in.now.streamName), files[i]))
		})
	}
	in.loss.addFiles(fmt.Sprintf(format, consumer), files...)
}

func (s *Store) consumerDir(name streamName, consumer string) string {
	return filepath.Join(s.streamDir(name), "obs", consumer)
}

// consumerSums returns what an exact inventory keeps of a stream's durable consumers.
func (s *Store) consumerSums(name streamName) (map[string]uint32, error) {
	consumers, err := subdirectories(s.consumerDir(name, ""))
	if err != nil {
		return nil, err
	}
	sums := map[string]uint32{}
	for _, consumer := range consumers {
		state, err := readIfExists(filepath.Join(s.consumerDir(name, consumer), stateFile))
		if err != nil {
			return nil, err
		}
		if state != nil {
			sums[consumer] = crc32.ChecksumIEEE(state)
		}
	}
	return sums, nil
}

// lastDelivered reads a consumer's state, and returns the last sequence of the stream that
// it was given. The state has no checksum, so only damage to its structure shows here.
func lastDelivered(state []byte) (sequence uint64, ok bool) {
	const magic, version = 22, 2
	if len(state) < 2 || state[0] != magic || state[1] != version {
		return 0, false
	}
	var numbers []uint64
	for rest := state[2:]; len(rest) > 0; {
		number, n := binary.Uvarint(rest)
		if n <= 0 {
			return 0, false
		}
		numbers, rest = append(numbers, number), rest[n:]
	}
	if len(numbers) < 6 {
		return 0, false
	}
	// The floor of acknowledgements and the last delivery come first, each as a count of
	// deliveries and as a sequence. Then come the pending messages, with a base time and
	// three numbers each, and the redelivered ones, with two numbers each.
	floor, deliveries, delivered, pending, rest := numbers[1], numbers[2], numbers[3], numbers[4], numbers[5:]
	if pending > 0 {
		if pending > uint64(len(rest)) || 1+3*pending >= uint64(len(rest)) {
			return 0, false
		}
		rest = rest[1+3*pending:]
	}
	if uint64(len(rest)-1) != 2*rest[0] || floor > delivered {
		return 0, false
	}
	if deliveries == 0 { // the sequence is where it is to start, which may lie ahead
		return 0, true
	}
	return delivered, true
}
