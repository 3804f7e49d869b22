package store

import (
	"encoding/binary"
	"encoding/json"
	"errors"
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
		if err := in.readConsumer(consumer, sums); err != nil {
			return err
		}
	}
	return nil
}

func (in *inspection) readConsumer(consumer string, sums map[string]uint32) error {
	s, name := in.store, in.now.streamName
	dir, context := s.consumerDir(name, consumer), name.Stream+"."+consumer
	settings, err := s.readSettings(dir, name.Account, context)
	if err != nil {
		return err
	}
	matches, err := s.checkSum(dir, name.Stream+"/"+consumer, json.Valid(settings))
	if err != nil {
		return err
	}
	raw, err := readIfExists(filepath.Join(dir, stateFile))
	if err != nil {
		return err
	}
	key, err := s.readKey(filepath.Join(dir, keyFile), name.Account, context)
	switch {
	case errors.Is(err, errBadKey), err == nil && matches && s.tested && !json.Valid(settings):
		in.noteDamagedConsumer(consumer, "the key of consumer %s is damaged, so it must be created again, and starts over", metaFile, sumFile, stateFile, keyFile)
		return nil
	case err != nil:
		return err
	case !matches && raw != nil: // with no state, it was being created or deleted, or has handled nothing
		in.noteDamagedConsumer(consumer, "the settings of consumer %s are damaged, so it must be created again", metaFile, sumFile)
	}
	data, _ := key.open(raw)
	state, wellFormed := parseState(data)
	sum, recorded := sums[consumer]
	changed := recorded && sum != crc32.ChecksumIEEE(raw) && !in.savedLate(dir)
	switch {
	case changed, in.changedAtRest(consumer, dir, raw), raw != nil && !wellFormed && s.tested:
		in.noteDamagedConsumer(consumer, "the state of consumer %s is damaged, so it starts over", stateFile)
	case state.deliveries == 0: // its sequence is where it is to start, which may lie ahead
	case state.delivered > max(in.now.highest(), in.oldHighest()) && !in.now.meta.skipsSequences():
		// Either the state is wrong, or the stream's end was lost.
		in.noteDamagedConsumer(consumer, "consumer %s was given messages that the stream does not have, so it starts over", stateFile)
		in.loss.problems[len(in.loss.problems)-1] += fmt.Sprintf(" (%v)", sequences{in.now.highest() + 1, state.delivered})
	default:
		in.delivered = max(in.delivered, state.delivered)
		if !recorded && key.seed == nil && s.tested && state.pending == 0 && state.delivered > state.floor {
			// With nothing pending, only other subjects' messages can rightly lie between the two.
			// So going back repeats nothing, and undoes any damage that would skip messages.
			return replaceFile(filepath.Join(dir, stateFile), state.backAtFloor())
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

// consumerState is a consumer's position. floor and delivered are sequences of the stream.
type consumerState struct {
	floor, deliveries, delivered, pending uint64

	head    []byte
	numbers []uint64
}

func (c consumerState) backAtFloor() []byte {
	data := slices.Clone(c.head)
	for _, number := range slices.Concat(c.numbers[:3], []uint64{c.floor}, c.numbers[4:]) {
		data = binary.AppendUvarint(data, number)
	}
	return data
}

// parseState reads a consumer's state. That has no checksum, so only damage to its structure shows here.
func parseState(state []byte) (consumerState, bool) {
	const magic, version = 22, 2
	if len(state) < 2 || state[0] != magic || state[1] != version {
		return consumerState{}, false
	}
	var numbers []uint64
	for rest := state[2:]; len(rest) > 0; {
		number, n := binary.Uvarint(rest)
		if n <= 0 {
			return consumerState{}, false
		}
		numbers, rest = append(numbers, number), rest[n:]
	}
	if len(numbers) < 6 {
		return consumerState{}, false
	}
	// The floor of acknowledgements and the last delivery come first, each as a count of
	// deliveries and as a sequence. Then come the pending messages, with a base time and
	// three numbers each, and the redelivered ones, with two numbers each.
	floor, deliveries, delivered, pending, rest := numbers[1], numbers[2], numbers[3], numbers[4], numbers[5:]
	if pending > 0 {
		if pending > uint64(len(rest)) || 1+3*pending >= uint64(len(rest)) {
			return consumerState{}, false
		}
		rest = rest[1+3*pending:]
	}
	if uint64(len(rest)-1) != 2*rest[0] || floor > delivered {
		return consumerState{}, false
	}
	return consumerState{floor, deliveries, delivered, pending, state[:2], numbers}, true
}
