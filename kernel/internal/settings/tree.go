package settings

import (
	"errors"
	"fmt"
	"strings"
)

// Every source is first turned into a tree, so that values are decoded alike wherever
// they come from, and YAML never guesses that the text 1.10 is the number 1.1. A tree is
// nil, a string, a []any of trees, or one of the types below.
type (
	// literal is a number or a boolean that had no quotes. It is text like any other,
	// except to a field of type any.
	literal string

	// lostText is a value that YAML reads as null, although it looks like text to the
	// person who wrote it, such as #general. It is refused where text is expected.
	lostText struct{ line int }

	// mapping holds named trees, in the order in which they were written.
	mapping []entry
)

type entry struct {
	name  string
	value any
	line  int // zero if it is not from YAML
}

func (t lostText) error() error {
	return fmt.Errorf("line %d: YAML does not read a value that begins with # or & as text (quote it, or remove it)", t.line)
}

func textOf(tree any) (text string, isText bool) {
	if text, ok := tree.(literal); ok {
		return string(text), true
	}
	text, isText = tree.(string)
	return text, isText
}

// splitText reads a list or a map from one line: "a,b", "k=v,l=w", or YAML's bracketed
// forms for values that hold commas or nest. A tree that is not text is returned as it is.
func splitText(tree any, isList bool) (any, error) {
	text, isText := textOf(tree)
	if !isText {
		return tree, nil
	}
	text = strings.TrimSpace(text)
	if strings.HasPrefix(text, "[") && strings.HasSuffix(text, "]") || strings.HasPrefix(text, "{") {
		tree, _, err := parseYAML(text)
		return tree, err
	}
	items, entries, seen := []any{}, mapping{}, map[string]bool{}
	for item := range strings.SplitSeq(text, ",") {
		item = strings.TrimSpace(item)
		name, value, isPair := strings.Cut(item, "=")
		name = strings.TrimSpace(name)
		switch {
		case item == "":
		case isList:
			items = append(items, item)
		case !isPair:
			return nil, errors.New("needs entries of the form name=value")
		case seen[name]:
			return nil, fmt.Errorf("%s is given twice", showName(name))
		default:
			seen[name] = true
			entries = append(entries, entry{name: name, value: strings.TrimSpace(value)})
		}
	}
	if isList {
		return items, nil
	}
	return entries, nil
}
