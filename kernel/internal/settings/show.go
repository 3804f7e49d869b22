package settings

import (
	"cmp"
	"fmt"
	"slices"
	"strings"
	"unicode"

	"go.yaml.in/yaml/v3"
)

// Help lists every key by section, with its flag, default and variable.
func (r *Reader) Help(program string) string {
	layers, _ := r.assignedLayers()
	settings, _ := r.merge(layers, nil) // each was checked when it was assigned
	defaults, encoder := r.newValues(settings, nil), newEncoder(true)
	var b strings.Builder
	heading := ""
	for _, i := range r.sectionsByName() {
		section := r.sections[i]
		if section.name != heading || b.Len() == 0 {
			heading = section.name
			fmt.Fprintf(&b, "\n%s:\n", cmp.Or(heading, "top level"))
		}
		for _, k := range section.keys {
			name := "--" + k.name
			if r.flags[k.name] == nil {
				name = k.name + " (no flag)"
			}
			fmt.Fprintf(&b, "  %s %s", name, cmp.Or(strings.Join(k.oneOf, "|"), k.typeName()))
			if k.fileFor == nil && !k.optionalSection {
				text := oneLine(encoder.encodeKey(k, k.field(defaults.sections[i])))
				if text != "" && text != "[]" && text != "{}" {
					fmt.Fprintf(&b, " (default %s)", text)
				}
			}
			fmt.Fprintf(&b, "\n      %s\n", strings.TrimSpace(k.help+" [$"+Variable(program, k.name)+"]"))
		}
	}
	return b.String()
}

// YAML gives the values as a configuration file, with secrets masked and a comment on each
// value that is not the default, saying where it came from.
func (v *Values) YAML() string {
	root, encoder := &yaml.Node{Kind: yaml.MappingNode}, newEncoder(true)
	for _, i := range v.reader.sectionsByName() {
		for _, k := range v.reader.sections[i].keys {
			field := k.field(v.sections[i])
			if k.fileFor != nil || !field.IsValid() || k.optionalSection && !field.IsNil() {
				continue
			}
			at := root
			for name := range strings.SplitSeq(k.name, ".") {
				at = member(at, name)
			}
			*at = *nodeOf(encoder.encodeKey(k, field), true)
			if k.typeName() != "string" && k.typeName() != "value" && at.Value != mask {
				at.Tag = "" // a mode or a size needs no quotes, although it looks like a number
			}
			if v.IsSet(k.name) {
				at.LineComment = v.settings[k.name].source
			}
		}
	}
	return format(root)
}

// sectionsByName returns the indexes of the sections, in the order of their names.
func (r *Reader) sectionsByName() []int {
	indexes := make([]int, len(r.sections))
	for i := range indexes {
		indexes[i] = i
	}
	slices.SortStableFunc(indexes, func(a, b int) int { return cmp.Compare(r.sections[a].name, r.sections[b].name) })
	return indexes
}

// member returns the value under name in a mapping, adding it if need be.
func member(mapping *yaml.Node, name string) *yaml.Node {
	for pair := range slices.Chunk(mapping.Content, 2) {
		if pair[0].Value == name {
			return pair[1]
		}
	}
	value := &yaml.Node{Kind: yaml.MappingNode}
	mapping.Content = append(mapping.Content, textNode(name), value)
	return value
}

// nodeOf returns a tree as YAML on one line. With escape, text reads back from a file as
// it is, and not as a placeholder.
func nodeOf(tree any, escape bool) *yaml.Node {
	element := func(tree any) *yaml.Node {
		if tree == nil {
			return &yaml.Node{Kind: yaml.ScalarNode, Value: "null"}
		}
		return nodeOf(tree, escape)
	}
	node := &yaml.Node{Kind: yaml.ScalarNode}
	switch tree := tree.(type) {
	case string:
		if escape {
			tree = strings.ReplaceAll(tree, "${", "$${")
		}
		return textNode(tree)
	case literal:
		node.Value = string(tree)
	case []any:
		node.Kind, node.Style = yaml.SequenceNode, yaml.FlowStyle
		for _, item := range tree {
			node.Content = append(node.Content, element(item))
		}
	case mapping:
		node.Kind, node.Style = yaml.MappingNode, yaml.FlowStyle
		for _, e := range tree {
			node.Content = append(node.Content, textNode(e.name), element(e.value))
		}
	}
	return node
}

func textNode(text string) *yaml.Node {
	node := &yaml.Node{Kind: yaml.ScalarNode, Tag: "!!str", Value: strings.ToValidUTF8(text, "\uFFFD")}
	if text == "<<" || strings.ContainsFunc(text, func(c rune) bool { return !unicode.IsPrint(c) }) {
		node.Style = yaml.DoubleQuotedStyle
	}
	return node
}

// oneLine returns a tree as a message shows it.
func oneLine(tree any) string {
	if text, isText := textOf(tree); isText || tree == nil {
		return text
	}
	return strings.TrimSpace(format(nodeOf(tree, false)))
}

func format(node *yaml.Node) string {
	var b strings.Builder
	encoder := yaml.NewEncoder(&b)
	encoder.SetIndent(2)
	_ = encoder.Encode(node) // it cannot fail, since the nodes hold only valid text
	return b.String()
}
