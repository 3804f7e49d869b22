package settings

import (
	"fmt"
	"slices"
	"strings"
)

// maxErrors bounds how many mistakes are reported at once.
const maxErrors = 20

// layer matches what one source says to keys. A struct inside a list or a map is read
// through a layer too, so it follows the same rules as the top of a file.
type layer struct {
	keys       *keySet
	nullClears bool // a null is a value, and does not mean "keep the default"

	// These are set for a file.
	file     string
	ignored  []string
	expander *expander

	choices  []*choice
	byTarget map[*key]*choice
	errs     []error
}

// choice is the value that a source gives to a key.
type choice struct {
	key    *key
	tree   any
	source string
}

func (l *layer) fail(source string, err error) {
	if source != "" {
		err = fmt.Errorf("%s: %w", source, err)
	}
	l.errs = append(l.errs, err)
}

func (l *layer) putEntries(section string, entries mapping, source string) {
	for _, e := range entries {
		if l.file != "" && e.line > 0 {
			source = fmt.Sprintf("%s:%d", l.file, e.line)
		}
		l.put(join(section, e.name), e.value, source)
	}
}

// put adds the value of a key, or the values in a section.
func (l *layer) put(name string, tree any, source string) {
	if len(l.errs) >= maxErrors {
		return
	}
	k := l.keys.byName[name]
	if _, lost := tree.(lostText); lost && (k == nil || !k.holdsText()) {
		tree = nil
	}
	example, isSection := l.keys.sections[name]
	entries, isMapping := tree.(mapping)
	switch {
	case k != nil:
		if err := l.putKey(k, tree, source); err != nil {
			l.fail(source, err)
		}
	case isMapping && isSection:
		l.putEntries(name, entries, source)
	case isSection && tree != nil:
		l.fail(source, fmt.Errorf("%s is a section, and needs keys such as %s on lines below it, indented with plain spaces", name, example))
	case isSection, l.ignores(name), tree == nil && l.ignoresUnder(name):
	case isMapping && l.ignoresUnder(name):
		l.putEntries(name, entries, source)
	default:
		l.failUnknown(name, tree, source)
	}
}

func (l *layer) putKey(k *key, tree any, source string) (err error) {
	if tree == nil && !l.nullClears {
		return nil
	}
	if k.optionalSection && tree != nil {
		return l.putOptionalSection(k, tree, source)
	}
	if l.expander != nil {
		tree, err = l.expander.expand(tree)
		if err != nil {
			return fmt.Errorf("%s: %w", k.name, err)
		}
	}
	if k.fileFor != nil && (tree == "" || tree == nil) {
		return nil
	}
	return l.choose(&choice{k, tree, source})
}

// putOptionalSection makes the section present, even if it has no entries, and adds those.
func (l *layer) putOptionalSection(k *key, tree any, source string) error {
	tree, err := splitText(tree, false)
	if err != nil {
		return fmt.Errorf("%s: %w", k.name, err)
	}
	entries, isMapping := tree.(mapping)
	if !isMapping {
		return fmt.Errorf("%s: needs a map", k.name)
	}
	l.choices = append(l.choices, &choice{k, mapping{}, source})
	l.putEntries(k.name, entries, source)
	return nil
}

// choose refuses a second value for a key. An empty secret gives way to its twin, since a
// template often writes out both.
func (l *layer) choose(c *choice) error {
	target := c.key.target()
	earlier := l.byTarget[target]
	switch {
	case earlier == nil:
		if l.byTarget == nil {
			l.byTarget = map[*key]*choice{}
		}
		l.byTarget[target] = c
		l.choices = append(l.choices, c)
	case earlier.key != c.key && earlier.tree == "":
		*earlier = *c
	case earlier.key != c.key && c.tree == "":
	case earlier.source == "":
		return fmt.Errorf("%s is set twice", target.name)
	default:
		return fmt.Errorf("%s is also set by %s", target.name, earlier.source)
	}
	return nil
}

// ignores reports whether a name that is not defined may be in the file. Names at the top
// that begin with "x-" are a place for anchors, as in a Compose file.
func (l *layer) ignores(name string) bool {
	covers := func(ignored string) bool { return name == ignored || strings.HasPrefix(name, ignored+".") }
	return l.file != "" && strings.HasPrefix(name, "x-") || slices.ContainsFunc(l.ignored, covers)
}

func (l *layer) ignoresUnder(section string) bool {
	return slices.ContainsFunc(l.ignored, func(ignored string) bool { return strings.HasPrefix(ignored, section+".") })
}

// failUnknown reports a mistyped section by its first key, which is the better guide to
// the nearest valid name.
func (l *layer) failUnknown(name string, tree any, source string) {
	if entries, _ := tree.(mapping); len(entries) > 0 && showName(name) == name {
		l.putEntries(name, entries[:1], source)
		return
	}
	l.fail(source, fmt.Errorf("unknown key %s%s", showName(name), suggest(name, slices.Concat(l.keys.names(), l.ignored))))
}
