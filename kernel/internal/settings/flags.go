package settings

import (
	"slices"
	"strings"

	"github.com/spf13/pflag"
)

// AddFlags adds a flag for each key, and makes those flags a source. Their values are
// checked by Read. A key at the top of the file whose name is taken, such as "version",
// has no flag.
func (r *Reader) AddFlags(flags *pflag.FlagSet) {
	for _, name := range r.keys.names() {
		if flags.Lookup(name) != nil {
			continue
		}
		k := r.keys.byName[name]
		r.flags[name] = &flagValue{key: k}
		flag := flags.VarPF(r.flags[name], name, "", k.help)
		if k.typeName() == "bool" {
			flag.NoOptDefVal = "true"
		}
	}
}

func (r *Reader) flagLayer() *layer {
	l := &layer{keys: r.keys}
	for _, k := range r.keys.list {
		if flag := r.flags[k.name]; flag != nil && len(flag.texts) > 0 {
			l.put(k.name, flag.tree(), "flag --"+k.name)
		}
	}
	return l
}

// flagValue keeps a flag's text. Repeating a list or a map adds to it; otherwise the last
// one wins.
type flagValue struct {
	key   *key
	texts []string
}

func (v *flagValue) String() string { return strings.Join(v.texts, ",") }
func (v *flagValue) Type() string   { return v.key.typeName() }

func (v *flagValue) Set(text string) error {
	if kind := v.Type(); kind != "list" && kind != "map" {
		v.texts = nil
	}
	v.texts = append(v.texts, text)
	return nil
}

// tree joins the occurrences of a repeated flag. One that is malformed is returned as it
// is, so that decoding refuses it with the reason.
func (v *flagValue) tree() any {
	if len(v.texts) == 1 {
		return v.texts[0]
	}
	items, entries, isList := []any{}, mapping{}, v.Type() == "list"
	for _, text := range v.texts {
		tree, _ := splitText(text, isList)
		if more, ok := tree.([]any); ok && isList {
			items = append(items, more...)
		} else if more, ok := tree.(mapping); ok && !isList {
			for _, e := range more {
				entries = append(slices.DeleteFunc(entries, func(old entry) bool { return old.name == e.name }), e)
			}
		} else {
			return text
		}
	}
	if isList {
		return items
	}
	return entries
}
