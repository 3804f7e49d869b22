package settings

import (
	"errors"
	"fmt"
	"regexp"
	"strings"
)

var (
	// placeholder matches $${, ${NAME} and ${NAME:-default}.
	placeholder = regexp.MustCompile(`\$\$\{|\$\{([A-Za-z_]\w*)(:-[^}]*)?\}`)
	// otherPlaceholder matches a whole value in a form that shells or other programs expand,
	// such as ${NAME:?message}. Taken as text, it would become a password that anyone can guess.
	otherPlaceholder = regexp.MustCompile(`^\$\{[A-Za-z_]\w*(?:[-?=+]|:[^-}])[^}]*\}$`)
)

// expander replaces the placeholders in the values of one file. It works on the parsed
// tree, so the text of a variable is never read as YAML.
type expander struct {
	environment map[string]string
	budget      int // the bytes that variables may still add
}

func newExpander(environment map[string]string) *expander {
	return &expander{environment: environment, budget: maxExpansion}
}

// expand changes the tree in place, and returns it.
func (e *expander) expand(tree any) (any, error) {
	var err error
	switch tree := tree.(type) {
	case string:
		return e.expandText(tree)
	case []any:
		for i := 0; i < len(tree) && err == nil; i++ {
			tree[i], err = e.expand(tree[i])
		}
	case mapping:
		for i := 0; i < len(tree) && err == nil; i++ {
			tree[i].value, err = e.expand(tree[i].value)
		}
	}
	return tree, err
}

func (e *expander) expandText(text string) (string, error) {
	if otherPlaceholder.MatchString(text) {
		return "", errors.New("only ${NAME} and ${NAME:-default} are expanded (write $${ for the text ${)")
	}
	var err error
	expanded := placeholder.ReplaceAllStringFunc(text, func(match string) string {
		var value string
		if err == nil {
			value, err = e.valueOf(match)
		}
		return value
	})
	return expanded, err
}

func (e *expander) valueOf(match string) (string, error) {
	if match == "$${" {
		return "${", nil
	}
	name, fallback, hasFallback := strings.Cut(match[len("${"):len(match)-len("}")], ":-")
	value, isSet := e.environment[name]
	e.budget -= len(value)
	switch {
	case strings.Contains(fallback, "${"):
		return "", fmt.Errorf("the default of the variable %s cannot hold another ${", showName(name))
	case e.budget < 0:
		return "", fmt.Errorf("variables expand to more than the limit of %d MiB", maxExpansion>>20)
	case value == "" && hasFallback:
		return fallback, nil
	case !isSet:
		return "", fmt.Errorf("the variable %s is not set (set it, give a default as in ${NAME:-default}, or write $${ for the text ${)", showName(name))
	}
	return value, nil
}
