package store

import (
	"cmp"
	"fmt"
	"hash/crc32"
	"os"
	"path/filepath"
	"slices"
	"strings"
)

const (
	lostDir     = "lost"
	acceptedDir = "accepted"
	reportFile  = "report.txt"
)

// sequences is a range of a stream, with both ends included.
type sequences struct{ first, last uint64 }

func (s sequences) String() string {
	if s.first == s.last {
		return fmt.Sprint(s.first)
	}
	return fmt.Sprintf("%d to %d", s.first, s.last)
}

// loss is what one stream has lost.
type loss struct {
	ranges   []sequences // in order, and none touches another
	problems []string
	files    []string // to copy, from the stream's directory
}

func (l *loss) addRange(first, last uint64) {
	if first == 0 || first > last {
		return
	}
	all := slices.Concat(l.ranges, []sequences{{first, last}})
	slices.SortFunc(all, func(a, b sequences) int { return cmp.Compare(a.first, b.first) })
	l.ranges = all[:1]
	for _, next := range all[1:] {
		if current := &l.ranges[len(l.ranges)-1]; next.first <= current.last+1 {
			current.last = max(current.last, next.last)
		} else {
			l.ranges = append(l.ranges, next)
		}
	}
}

func (l *loss) addFiles(problem string, files ...string) {
	l.problems, l.files = append(l.problems, problem), append(l.files, files...)
}

func (l *loss) describe(name streamName) string {
	if len(l.ranges) == 0 {
		return fmt.Sprintf("%v: %s", name, strings.Join(l.problems, "; "))
	}
	noun, ranges := "messages", make([]string, len(l.ranges))
	if len(l.ranges) == 1 && l.ranges[0].first == l.ranges[0].last {
		noun = "message"
	}
	for i, r := range l.ranges {
		ranges[i] = r.String()
	}
	why := cmp.Or(strings.Join(l.problems, "; "), "a file is missing or cut short")
	return fmt.Sprintf("%v has lost %s %s: %s", name, noun, strings.Join(ranges, ", "), why)
}

// report puts a loss on record. The same loss gets the same directory, so a crash before
// the repair does not report it twice.
func (s *Store) report(name streamName, l loss) error {
	text := l.describe(name)
	id := fmt.Sprintf("%.50s-%08x", name.Stream, crc32.ChecksumIEEE([]byte(text)))
	dir := filepath.Join(s.dir, lostDir, id)
	for _, file := range l.files {
		data, err := readIfExists(filepath.Join(s.streamDir(name), file))
		if err == nil && data != nil {
			err = replaceFile(filepath.Join(dir, file), data)
		}
		if err != nil {
			return fmt.Errorf("%s, and no copy can be kept: %w", text, err)
		}
	}
	if err := replaceFile(filepath.Join(dir, reportFile), []byte(text+"\n")); err != nil {
		return fmt.Errorf("%s, which cannot be put on record: %w", text, err)
	}
	return nil
}

// Loss is a loss that no operator has accepted yet.
type Loss struct {
	ID   string
	Dir  string // holds the report, and the damaged files as they were found
	Text string
}

// Losses lists the losses of the store in dir.
func Losses(dir string) ([]Loss, error) {
	ids, err := subdirectories(filepath.Join(dir, lostDir))
	if err != nil {
		return nil, err
	}
	var losses []Loss
	for _, id := range ids {
		l := Loss{ID: id, Dir: filepath.Join(dir, lostDir, id)}
		text, err := readIfExists(filepath.Join(l.Dir, reportFile))
		if err != nil {
			return nil, err
		}
		if text != nil {
			l.Text = strings.TrimSpace(string(text))
			losses = append(losses, l)
		}
	}
	return losses, nil
}

// Accept takes a loss off the list, and keeps its files.
func Accept(dir string, l Loss) error {
	accepted := filepath.Join(dir, acceptedDir, l.ID)
	if err := os.MkdirAll(filepath.Dir(accepted), 0o700); err != nil {
		return err
	}
	if err := os.RemoveAll(accepted); err != nil {
		return err
	}
	return os.Rename(l.Dir, accepted)
}
