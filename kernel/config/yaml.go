package config

import (
	"bytes"
	"errors"
	"fmt"
	"io"
	"slices"
	"strings"

	"go.yaml.in/yaml/v3"
)

// parseYAML returns the one document of text, or nil if it is empty.
func parseYAML(text []byte) (*yaml.Node, error) {
	var root *yaml.Node
	for decoder := yaml.NewDecoder(bytes.NewReader(text)); ; {
		var doc yaml.Node
		if err := decoder.Decode(&doc); errors.Is(err, io.EOF) {
			return root, nil
		} else if err != nil && strings.HasSuffix(err.Error(), "cannot start any token") {
			return nil, fmt.Errorf("%w (indent with spaces, not tabs, and quote a value that begins with @, %% or `)", err)
		} else if err != nil {
			return nil, err
		}
		if err := vet(&doc, map[*yaml.Node]bool{}, new(mostBytes)); err != nil {
			return nil, err
		}
		if len(doc.Content) == 0 || isNull(doc.Content[0]) {
			continue
		}
		if root != nil {
			return nil, fmt.Errorf("line %d: a second YAML document begins; merge it into the first", doc.Line)
		}
		root = doc.Content[0]
	}
}

func resolved(node *yaml.Node) *yaml.Node {
	if node.Kind == yaml.AliasNode {
		return node.Alias
	}
	return node
}

func isNull(node *yaml.Node) bool { return node.ShortTag() == "!!null" }

// vet refuses repeated keys, and aliases that loop or expand to more nodes than budget.
// The library does so only while decoding, in time that is quadratic in a mapping's size.
func vet(node *yaml.Node, within map[*yaml.Node]bool, budget *int) error {
	if node = resolved(node); within[node] {
		return fmt.Errorf("line %d: the anchor %q contains itself", node.Line, node.Anchor)
	}
	if *budget--; *budget < 0 {
		return fmt.Errorf("line %d: aliases expand to more than %d values", node.Line, mostBytes)
	}
	within[node] = true
	defer delete(within, node)
	lines := map[string]int{}
	for i, part := range node.Content {
		if key := resolved(part); node.Kind == yaml.MappingNode && i%2 == 0 {
			if line, repeated := lines[key.Value]; repeated {
				return fmt.Errorf("line %d: the key %q is already defined at line %d", part.Line, key.Value, line)
			}
			lines[key.Value] = part.Line
		}
		if err := vet(part, within, budget); err != nil {
			return err
		}
	}
	return nil
}

// entriesOf returns a mapping's entries, with aliases and merges resolved.
func entriesOf(mapping *yaml.Node) map[string]*yaml.Node {
	entries := map[string]*yaml.Node{}
	for pair := range slices.Chunk(mapping.Content, 2) {
		key, value := resolved(pair[0]), resolved(pair[1])
		merged := value.Content
		if value.Kind != yaml.SequenceNode {
			merged = []*yaml.Node{value}
		}
		if key.ShortTag() != "!!merge" || slices.ContainsFunc(merged, func(n *yaml.Node) bool { return resolved(n).Kind != yaml.MappingNode }) {
			entries[key.Value] = value
			continue
		}
		for _, other := range merged {
			for name, value := range entriesOf(resolved(other)) {
				if entries[name] == nil {
					entries[name] = value
				}
			}
		}
	}
	return entries
}

func treeOf(node *yaml.Node) any {
	switch node = resolved(node); {
	case isNull(node):
		return nil
	case node.Kind == yaml.SequenceNode:
		items := make([]any, len(node.Content))
		for i, item := range node.Content {
			items[i] = treeOf(item)
		}
		return items
	case node.Kind == yaml.MappingNode:
		entries := map[string]any{}
		for name, value := range entriesOf(node) {
			entries[name] = treeOf(value)
		}
		return entries
	}
	return node.Value
}
