package config

import (
	"fmt"
	"io"
	"maps"
	"os"
	"slices"
	"strings"

	"go.yaml.in/yaml/v3"
)

// mostBytes bounds a configuration or secret file. It is what a Kubernetes
// ConfigMap can hold.
const mostBytes = 1 << 20

// LoadFile loads a YAML file of at most 1 MiB. Keys may be nested or dotted. One
// with no value is left as it was.
func (s *Store) LoadFile(path string) error {
	text, err := readBounded(path)
	if err != nil {
		return err
	}
	root, err := parseYAML(text)
	if err != nil {
		return fmt.Errorf("%s: %w", path, err)
	}
	if root == nil {
		return nil
	}
	if root.Kind != yaml.MappingNode {
		return fmt.Errorf("%s:%d: expected sections of keys, such as \"log:\"", path, root.Line)
	}
	l := s.newLayer()
	l.putSection(path, "", root)
	return l.commit()
}

func (l *layer) putSection(path, prefix string, node *yaml.Node) {
	entries, lines := entriesOf(node), map[string]int{}
	for pair := range slices.Chunk(node.Content, 2) {
		lines[pair[0].Value] = pair[0].Line
	}
	inFileOrder := func(a, b string) int { return lines[a] - lines[b] }
	for _, short := range slices.SortedStableFunc(maps.Keys(entries), inFileOrder) {
		name, value := prefix+short, entries[short]
		line, own := lines[short]
		if !own { // merged in by "<<"
			line = value.Line
		}
		source, isKey := fmt.Sprintf("%s:%d", path, line), l.store.keys[name] != nil
		switch {
		case len(l.errs) >= mostErrors:
			return
		case isNull(value) && (isKey || l.store.hasSection(name)):
		case !isKey && value.Kind == yaml.MappingNode && (len(value.Content) > 0 || l.store.hasSection(name)):
			l.putSection(path, name+".", value)
		case !isKey && l.store.hasSection(name):
			l.errs = append(l.errs, fmt.Errorf("%s: %s is a section, and needs keys such as %s on lines below it, indented with plain spaces", source, name, l.store.keysUnder(name)[0]))
		default:
			l.put(name, treeOf(value), source)
		}
	}
}

func (s *Store) keysUnder(section string) []string {
	return slices.DeleteFunc(s.Keys(), func(name string) bool { return !strings.HasPrefix(name, section+".") })
}

func (s *Store) hasSection(name string) bool { return len(s.keysUnder(name)) > 0 }

// readSecret drops what an editor or `echo` adds around the value. An empty file
// is an error, since an empty secret often means "no protection".
func readSecret(path string) (string, error) {
	text, err := readBounded(path)
	secret := strings.TrimRight(strings.TrimPrefix(string(text), "\uFEFF"), "\r\n")
	if err == nil && secret == "" {
		err = fmt.Errorf("%s is empty", path)
	}
	return secret, err
}

func readBounded(path string) ([]byte, error) {
	f, err := os.Open(path)
	if err != nil {
		return nil, err
	}
	defer f.Close()
	text, err := io.ReadAll(io.LimitReader(f, mostBytes+1))
	if len(text) > mostBytes {
		return nil, fmt.Errorf("%s is larger than the limit of %v", path, Size(mostBytes))
	}
	return text, err
}
