package settings

import (
	"errors"
	"fmt"
	"maps"
	"reflect"
	"strings"
)

// maxReads bounds how often Read begins again because a file changed under it.
const maxReads = 10

// Read reads and validates every source. It begins again if a file changes meanwhile,
// so that it does not mix the files of two versions.
func (r *Reader) Read() (*Values, error) {
	for range maxReads {
		opener := r.newOpener()
		values, err := r.readOnce(opener)
		r.mu.Lock()
		r.read, r.polled = opener.files, opener.files
		r.mu.Unlock()
		if maps.Equal(opener.files, opener.files.readAgain(r.process.Directory)) {
			return values, err
		}
	}
	return nil, errors.New("the configuration's files keep changing while they are read")
}

// Salvage returns the values that can be read although a file is wrong, and validates
// nothing. A mistake in a flag or a variable is still an error.
func (r *Reader) Salvage() (*Values, error) {
	if _, err := r.merge([]*layer{r.environmentLayer(), r.flagLayer()}, nil); err != nil {
		return nil, err
	}
	opener := r.newOpener()
	settings, _ := r.merge(r.layers(opener), opener) // Read reports what is wrong
	return r.newValues(settings, opener.files), nil
}

func (r *Reader) newOpener() *opener {
	r.mu.Lock()
	defer r.mu.Unlock()
	return &opener{directory: r.process.Directory, earlier: r.read, files: files{}}
}

// layers returns every source. Each overrides those before it.
func (r *Reader) layers(opener *opener) []*layer {
	layers, overrides := r.assignedLayers()
	for _, path := range r.process.Files {
		layers = append(layers, r.fileLayer(opener, path))
	}
	layers = append(layers, r.environmentLayer(), r.flagLayer())
	return append(layers, overrides...)
}

func (r *Reader) readOnce(opener *opener) (*Values, error) {
	settings, err := r.merge(r.layers(opener), opener)
	if err != nil {
		return nil, err
	}
	values := r.newValues(settings, opener.files)
	if err := values.validate(); err != nil {
		return nil, err
	}
	return values, nil
}

func (r *Reader) fileLayer(opener *opener, path string) *layer {
	l := &layer{keys: r.keys, file: path, ignored: r.ignored, expander: newExpander(r.process.Environment)}
	text, err := opener.text(path)
	if err != nil {
		l.fail("", err)
		return l
	}
	tree, line, err := parseYAML(text)
	if err != nil {
		l.fail(path, err)
		return l
	}
	if entries, ok := tree.(mapping); ok {
		l.putEntries("", entries, "")
	} else if tree != nil {
		l.fail(fmt.Sprintf("%s:%d", path, line), errors.New(`expected sections of keys, such as "log:"`))
	}
	return l
}

// merge decodes the value that wins for each key. The values that it overrides are
// checked too, but the files that they name are not opened. With no opener, none is.
func (r *Reader) merge(layers []*layer, opener *opener) (map[string]setting, error) {
	var errs []error
	winners := map[string]*choice{}
	for _, l := range layers {
		errs = append(errs, l.errs...)
		for _, c := range l.choices {
			if c.key.optionalSection && c.tree == nil {
				maps.DeleteFunc(winners, func(name string, _ *choice) bool { return strings.HasPrefix(name, c.key.name+".") })
			}
			winners[c.key.target().name] = c
		}
	}
	settings, keys := map[string]setting{}, keyCache{}
	for _, l := range layers {
		for _, c := range l.choices {
			name, d := c.key.target().name, &decoder{keys: keys}
			if winners[name] == c {
				d.opener = opener
			}
			value := reflect.New(c.key.typ).Elem()
			if err := d.decodeKey(c.key, c.tree, value); err != nil {
				errs = append(errs, fmt.Errorf("%s: %s: %w", c.source, c.key.name, err))
			} else if winners[name] == c {
				settings[name] = setting{value: value, source: c.source, written: written{c.tree, d.secrets}}
			}
		}
	}
	return settings, errors.Join(errs[:min(len(errs), maxErrors)]...)
}

// Watches reports whether the latest Read depended on any file.
func (r *Reader) Watches() bool {
	r.mu.Lock()
	defer r.mu.Unlock()
	return len(r.read) > 0
}

// Changed reports whether the files differ from what the latest Read found, and are as
// the previous call found them. A file that is still being written is so left alone.
func (r *Reader) Changed() bool {
	r.mu.Lock()
	read, before := r.read, r.polled
	r.mu.Unlock()
	now := read.readAgain(r.process.Directory)
	r.mu.Lock()
	r.polled = now
	r.mu.Unlock()
	return !maps.Equal(now, read) && maps.Equal(now, before)
}
