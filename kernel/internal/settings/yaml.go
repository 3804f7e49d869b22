package settings

import (
	"errors"
	"fmt"
	"io"
	"regexp"
	"slices"
	"strings"
	"unicode/utf8"

	"go.yaml.in/yaml/v3"
)

const (
	// maxDepth bounds how far lists and mappings nest.
	maxDepth = 64
	// maxExpansion bounds the bytes that aliases add to a file, and those that variables add.
	maxExpansion = 4 << 20
	// valueCost is what a value counts toward that bound, beside its text.
	valueCost = 8
)

var (
	lineBreak     = regexp.MustCompile("\r\n|[\r\n\u0085\u2028\u2029]") // as the library counts lines
	unknownAnchor = regexp.MustCompile(`unknown anchor '(.*)' referenced`)
	standardTags  = []string{"!!str", "!!int", "!!float", "!!bool", "!!null", "!!timestamp", "!!seq", "!!map", "!!merge"}
)

// parseYAML returns the one document of text as a tree, and the line on which it begins.
// Its errors never quote a value.
func parseYAML(text string) (tree any, line int, err error) {
	b := &treeBuilder{budget: maxExpansion, open: map[*yaml.Node]bool{}}
	for _, line := range lineBreak.Split(text, -1) {
		b.lines = append(b.lines, []rune(line))
	}
	decoder := yaml.NewDecoder(strings.NewReader(text))
	for {
		var document yaml.Node
		if err := decoder.Decode(&document); errors.Is(err, io.EOF) {
			return tree, line, nil
		} else if err != nil {
			return nil, 0, explainYAML(err, text)
		}
		root := document.Content[0]
		next, err := b.build(root, false)
		if err != nil {
			return nil, 0, err
		}
		if next != nil && tree != nil {
			return nil, 0, fmt.Errorf("line %d: a second YAML document begins; merge it into the first", document.Line)
		}
		if next != nil {
			tree, line = next, root.Line
		}
	}
}

// explainYAML adds the usual cause to an error of the library.
func explainYAML(err error, text string) error {
	message := err.Error()
	if match := unknownAnchor.FindStringSubmatch(message); match != nil { // the name may be a password
		before, _, _ := strings.Cut(text, "*"+match[1])
		return fmt.Errorf("line %d: an alias has no anchor (quote a value that begins with *)", len(lineBreak.Split(before, -1)))
	}
	if strings.HasPrefix(text, "```") {
		return fmt.Errorf("%w (remove the lines of ``` around the YAML)", err)
	}
	if before, _, found := strings.Cut(text, ":\u00a0"); found {
		return fmt.Errorf("%w (line %d has a no-break space after its colon; use a plain one)", err, len(lineBreak.Split(before, -1)))
	}
	if strings.HasSuffix(message, "cannot start any token") {
		return fmt.Errorf("%w (indent with spaces, not tabs, and quote a value that begins with @, %% or `)", err)
	}
	if strings.Contains(message, "expected ',' or") && strings.Contains(text, "${") {
		return fmt.Errorf("%w (between brackets or braces, quote a value that holds ${NAME})", err)
	}
	return err
}

// treeBuilder turns YAML nodes into a tree. The library resolves aliases and finds repeated
// keys only while it decodes, in time that is quadratic in a mapping's size.
type treeBuilder struct {
	lines  [][]rune            // the source, for what the nodes do not record
	open   map[*yaml.Node]bool // the nodes around the one that is being built
	budget int                 // what aliases may still add
}

func (b *treeBuilder) build(node *yaml.Node, inAlias bool) (any, error) {
	if node.Kind == yaml.AliasNode {
		node, inAlias = node.Alias, true
	}
	if inAlias {
		b.budget -= valueCost + len(node.Value)
	}
	switch {
	case b.open[node]:
		return nil, fmt.Errorf("line %d: an anchor contains itself", node.Line)
	case b.budget < 0:
		return nil, fmt.Errorf("line %d: aliases expand to more than the limit of %d MiB", node.Line, maxExpansion>>20)
	case len(b.open) >= maxDepth:
		return nil, fmt.Errorf("line %d: values nest deeper than the limit of %d levels", node.Line, maxDepth)
	case b.hasUnknownTag(node):
		return nil, fmt.Errorf("line %d: YAML reads a word that begins with ! as a tag, and tags are not supported (quote the value)", node.Line)
	case node.Kind == yaml.ScalarNode:
		return b.scalar(node), nil
	}
	b.open[node] = true
	defer delete(b.open, node)
	if node.Kind == yaml.MappingNode {
		return b.mapping(node, inAlias)
	}
	items := make([]any, len(node.Content))
	for i, item := range node.Content {
		var err error
		items[i], err = b.build(item, inAlias)
		if err != nil {
			return nil, err
		}
	}
	return items, nil
}

func (b *treeBuilder) hasUnknownTag(node *yaml.Node) bool {
	if node.Style&yaml.TaggedStyle != 0 {
		return !slices.Contains(standardTags, node.Tag)
	}
	// The library drops a lone "!" and leaves no trace of it in the node.
	return node.Kind == yaml.ScalarNode && b.source(node, 0, 1) == "!"
}

// source returns at most n characters of the node's line, from offset characters after
// the node's beginning.
func (b *treeBuilder) source(node *yaml.Node, offset, n int) string {
	if node.Line < 1 || node.Line > len(b.lines) {
		return ""
	}
	line := b.lines[node.Line-1]
	from := min(node.Column-1+offset, len(line))
	return string(line[from:min(from+n, len(line))])
}

// lookAhead is how many characters are enough to see past the spaces that align a column.
const lookAhead = 80

var attachedComment = regexp.MustCompile(`^\s+#\S`)

func (b *treeBuilder) scalar(node *yaml.Node) any {
	switch node.ShortTag() {
	case "!!int", "!!float", "!!bool":
		return literal(node.Value)
	case "!!null":
		if node.Value == "" && len(b.open) > 0 && (node.Anchor != "" || attachedComment.MatchString(b.source(node, 0, lookAhead))) {
			return lostText{node.Line}
		}
		return nil
	}
	return node.Value
}

func (b *treeBuilder) mapping(node *yaml.Node, inAlias bool) (any, error) {
	var entries, merged mapping
	lines := map[string]int{}
	for pair := range slices.Chunk(node.Content, 2) {
		key, line := pair[0], pair[0].Line
		if key.Kind == yaml.AliasNode {
			key = key.Alias
		}
		if key.Kind != yaml.ScalarNode {
			return nil, fmt.Errorf("line %d: a key is a list or a mapping (is this a template that was not filled in?)", line)
		}
		if _, err := b.build(pair[0], inAlias); err != nil { // for its tag, and its cost if it is an alias
			return nil, err
		}
		if node.Style&yaml.FlowStyle != 0 && b.lacksColon(pair[0]) {
			return nil, fmt.Errorf("line %d: a key between braces has no value (put a space after each colon, and quote a value that holds a comma)", line)
		}
		if earlier, repeated := lines[key.Value]; repeated {
			return nil, fmt.Errorf(`line %d: the key "%s" is already defined at line %d`, line, showName(key.Value), earlier)
		}
		lines[key.Value] = line
		value, err := b.build(pair[1], inAlias)
		if err != nil {
			return nil, err
		}
		if key.ShortTag() != "!!merge" {
			entries = append(entries, entry{key.Value, value, line})
			continue
		}
		merged, err = entriesToMerge(value, line)
		if err != nil {
			return nil, err
		}
	}
	for _, e := range merged {
		if _, defined := lines[e.name]; !defined {
			lines[e.name] = e.line
			entries = append(entries, e)
		}
	}
	return entries, nil
}

// lacksColon finds the second half of {password: a,b}, and {password:a}. YAML reads each
// as a key with no value.
func (b *treeBuilder) lacksColon(key *yaml.Node) bool {
	if key.Kind != yaml.ScalarNode || key.Style != 0 || key.Anchor != "" {
		return false
	}
	after := b.source(key, utf8.RuneCountInString(key.Value), lookAhead)
	return !strings.HasPrefix(strings.TrimSpace(after), ":")
}

// entriesToMerge returns the entries that the value of a "<<" key stands for.
func entriesToMerge(value any, line int) (mapping, error) {
	items, isList := value.([]any)
	if !isList {
		items = []any{value}
	}
	var merged mapping
	for _, item := range items {
		entries, isMapping := item.(mapping)
		if _, isEmpty := item.(lostText); !isMapping && !isEmpty && item != nil {
			return nil, fmt.Errorf("line %d: << needs a mapping, or a list of them", line)
		}
		merged = append(merged, entries...)
	}
	return merged, nil
}
