package config

import (
	"maps"
	"reflect"
	"strings"

	"github.com/spf13/pflag"
)

// Variable returns the environment variable for a program's key: both in upper
// case, with "_" for whatever is not a letter or a digit.
func Variable(program, key string) string { return variable(program + "." + key) }

// LoadEnvironment loads the [Variable] of each key, through a function like
// [os.LookupEnv]. Other variables are never read. An empty one counts only for a
// key that holds text or a list.
func (s *Store) LoadEnvironment(program string, lookup func(string) (string, bool)) error {
	l := s.newLayer()
	for _, name := range s.Keys() {
		kind := s.keys[name].typ.Kind()
		text, present := lookup(Variable(program, name))
		if present && (text != "" || kind == reflect.String && len(s.keys[name].oneOf) == 0 || kind == reflect.Slice) {
			l.put(name, text, "variable "+Variable(program, name))
		}
	}
	return l.commit()
}

// AddFlags adds a flag for each key. Their values are checked by [Store.LoadFlags].
func (s *Store) AddFlags(flags *pflag.FlagSet) {
	for _, name := range s.Keys() {
		k := s.keys[name]
		if flag := flags.VarPF(&flagValue{key: k}, name, "", k.help); typeName(k.typ) == "bool" {
			flag.NoOptDefVal = "true"
		}
	}
}

// LoadFlags loads the flags that [Store.AddFlags] added, once they are parsed.
func (s *Store) LoadFlags(flags *pflag.FlagSet) error {
	l := s.newLayer()
	flags.Visit(func(flag *pflag.Flag) {
		if value, ours := flag.Value.(*flagValue); ours {
			l.put(flag.Name, value.tree(), "flag --"+flag.Name)
		}
	})
	return l.commit()
}

// flagValue keeps a flag's text. Repeating a list or a map adds to it; otherwise
// the last one wins.
type flagValue struct {
	key   *key
	texts []string
}

func (v *flagValue) String() string { return strings.Join(v.texts, ",") }
func (v *flagValue) Type() string   { return typeName(v.key.typ) }

func (v *flagValue) Set(text string) error {
	if kind := v.Type(); kind != "list" && kind != "map" {
		v.texts = nil
	}
	v.texts = append(v.texts, text)
	return nil
}

// tree joins the occurrences of a repeated flag. One that is malformed is left as it
// is, to be refused with the reason.
func (v *flagValue) tree() any {
	if len(v.texts) == 1 {
		return v.texts[0]
	}
	items, entries, isList := []any{}, map[string]any{}, v.Type() == "list"
	for _, text := range v.texts {
		tree, _ := splitText(text, isList)
		if more, ok := tree.([]any); ok && isList {
			items = append(items, more...)
		} else if more, ok := tree.(map[string]any); ok && !isList {
			maps.Copy(entries, more)
		} else {
			return text
		}
	}
	if isList {
		return items
	}
	return entries
}
