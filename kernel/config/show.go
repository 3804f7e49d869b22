package config

import (
	"cmp"
	"fmt"
	"slices"
	"strings"

	"go.yaml.in/yaml/v3"
)

// Help lists every key by section, with its flag, default and variable.
func (s *Store) Help(program string) string {
	var b strings.Builder
	heading := ""
	for _, sec := range s.sorted() {
		if sec.name != heading {
			heading = sec.name
			fmt.Fprintf(&b, "\n%s:\n", heading)
		}
		for _, k := range sec.keys {
			fmt.Fprintf(&b, "  --%s %s", k.name, cmp.Or(strings.Join(k.oneOf, "|"), typeName(k.typ)))
			if fallback := k.node(k.fallback); fallback.Value != "" || len(fallback.Content) > 0 {
				text, _ := yaml.Marshal(fallback) // see node
				fmt.Fprintf(&b, " (default %s)", cmp.Or(fallback.Value, strings.TrimSpace(string(text))))
			}
			fmt.Fprintf(&b, "\n      %s\n", strings.TrimSpace(k.help+" [$"+Variable(program, k.name)+"]"))
		}
	}
	return b.String()
}

// YAML gives the values in force as a configuration file, with secrets masked and a
// comment on each value that is not the default saying where it came from.
func (s *Store) YAML() string {
	root := &yaml.Node{Kind: yaml.MappingNode}
	for _, sec := range s.sorted() {
		for _, k := range sec.keys {
			if k.fileFor != nil {
				continue
			}
			v, at := s.setting(k), root
			for name := range strings.SplitSeq(k.name, ".") {
				at = member(at, name)
			}
			*at = *k.node(v.Tree)
			at.LineComment = v.Source
		}
	}
	var b strings.Builder
	encoder := yaml.NewEncoder(&b)
	encoder.SetIndent(2)
	_ = encoder.Encode(root) // see node
	return b.String()
}

func (s *Store) sorted() []section {
	return slices.SortedStableFunc(slices.Values(s.sections), func(a, b section) int { return cmp.Compare(a.name, b.name) })
}

// member returns the value under name in a mapping, adding it if need be.
func member(mapping *yaml.Node, name string) *yaml.Node {
	for pair := range slices.Chunk(mapping.Content, 2) {
		if pair[0].Value == name {
			return pair[1]
		}
	}
	value := &yaml.Node{Kind: yaml.MappingNode}
	mapping.Content = append(mapping.Content, &yaml.Node{Kind: yaml.ScalarNode, Value: name}, value)
	return value
}

// node returns a value of the key as it may be shown, on one line. Encoding cannot
// fail, since a tree holds only strings.
func (k *key) node(tree any) *yaml.Node {
	if value, err := k.parse(tree); err == nil {
		tree = k.encode(value, true)
	} else if k.secret {
		tree = mask
	}
	node := &yaml.Node{}
	_ = node.Encode(tree)
	switch text, isText := tree.(string); {
	case tree == nil:
		node.Tag, node.Value = "", ""
	case !isText:
		node.Style = yaml.FlowStyle
	case typeName(k.typ) != "string" && text != mask: // a number or a bool needs no quotes
		node.Tag, node.Style = "", 0
	}
	return node
}
