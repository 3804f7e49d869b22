package kernel

import (
	"cmp"
	"errors"
	"fmt"
	"reflect"
	"slices"

	"go.uber.org/fx"

	"github.com/keelson/keelson/kernel/config"
	"github.com/keelson/keelson/kernel/internal/live"
	"github.com/keelson/keelson/kernel/internal/settings"
)

// Config provides a T whose fields are the keys of a configuration section, with the given
// defaults. Package [config] describes the fields and their tags. The keys of the section ""
// are at the top of the file.
//
// The T holds the values that the program started with. Config also provides a
// [*config.Live] of T, which follows reloads unless the program has decorated or replaced
// the T.
func Config[T any](section string, defaults T) fx.Option { return provideConfig(section, defaults, "") }

// NamedConfig is [Config] for a type that serves several sections. It provides the T and
// the [*config.Live] tagged name:"<section>".
func NamedConfig[T any](section string, defaults T) fx.Option {
	return provideConfig(section, defaults, nameTag(section))
}

func provideConfig[T any](name string, defaults T, tag string) fx.Option {
	id := settings.SectionID{Name: name, Type: reflect.TypeFor[T]()}
	newValue := func(k *core, store *config.Store) (T, error) {
		value, err := config.Decode[T](store, name)
		k.store.provided[id] = value
		k.origins.addConfig(value)
		return value, err
	}
	newLive := func(value T, k *core, _ *config.Store) *config.Live[T] {
		// A decorator runs only once, so what it did would be lost in a reload.
		if !settings.IsCopy(value, k.store.provided[id]) {
			return config.Fixed(value)
		}
		l := (*config.Live[T])(live.Whole[T](k.store.inForce.Follow(id)))
		k.origins.addConfig(l)
		return l
	}
	return fx.Provide(
		fx.Annotate(newValue, fx.ResultTags(tag)),
		fx.Annotate(newLive, fx.ParamTags(tag), fx.ResultTags(tag)),
		fx.Annotated{Group: "kernel.sections", Target: func() section { return section{name, defaults} }},
	)
}

// Set gives a configuration key a value, over every other source. The value is of
// the key's type, or is the text for one. Of two for one key, the later wins.
func Set(key string, value any) fx.Option {
	return editConfig(func(reader *settings.Reader) error { return reader.Set(key, value) })
}

// Default replaces the default of another module's key, for this program.
func Default(key string, value any) fx.Option {
	return editConfig(func(reader *settings.Reader) error { return reader.SetDefault(key, value) })
}

// IgnoreKeys names the keys and sections that belong to another program which shares this
// one's configuration file. Under those names, the file may hold keys that this program does
// not define. Any other unknown key is still an error.
func IgnoreKeys(names ...string) fx.Option {
	return editConfig(func(reader *settings.Reader) error { return reader.Ignore(names...) })
}

// editConfig calls f before the configuration is read. Edits apply in the order in which they
// are written.
func editConfig(f settings.Edit) fx.Option {
	return inOrder(func(k *core) edit {
		k.edits = append(k.edits, f)
		return edit{}
	})
}

// inOrder has the constructor of an edit called after those that are written before it. dig
// shuffles a group's values, but calls their constructors in order, and fx provides sibling
// modules in order.
func inOrder(constructor any) fx.Option {
	return fx.Module("config", fx.Provide(fx.Annotated{Group: "kernel.edits", Target: constructor}))
}

// checkEditOrder tries inOrder on the versions of fx and dig that the program was built with,
// since neither promises that order.
func checkEditOrder() error {
	const count = 12 // a shuffle leaves them in order once in 479 million times
	var called []int
	var options []fx.Option
	for i := range count {
		options = append(options, inOrder(func() edit {
			called = append(called, i)
			return edit{}
		}))
	}
	collect := fx.Invoke(fx.Annotate(func([]edit) {}, fx.ParamTags(`group:"kernel.edits"`)))
	if err := fx.New(fx.NopLogger, fx.Options(options...), collect).Err(); err != nil {
		return err
	}
	if !slices.IsSorted(called) {
		return errors.New("this version of fx or dig does not keep kernel.Set and kernel.Default in the order written (use the versions in Keelson's go.mod)")
	}
	return nil
}

type section struct {
	name     string
	defaults any
}

type edit struct{}

func (k *core) edit(store *configuration) error {
	if len(k.edits) > 1 {
		if err := checkEditOrder(); err != nil {
			return err
		}
	}
	for _, f := range k.edits {
		if err := f(store.reader); err != nil {
			return err
		}
	}
	return nil
}

// configuration is one application's sources and values.
type configuration struct {
	reader   *settings.Reader
	initial  *settings.Values // nil until load has read them
	inForce  live.Store
	provided map[settings.SectionID]any // the structs that fx was given
}

// defineAll returns a configuration with the kernel's own sections and the given ones.
func defineAll(sections []section) (*configuration, error) {
	slices.SortFunc(sections, func(a, b section) int {
		return cmp.Or(cmp.Compare(a.name, b.name), cmp.Compare(fmt.Sprintf("%T", a.defaults), fmt.Sprintf("%T", b.defaults)))
	})
	c := &configuration{reader: settings.NewReader(), provided: map[settings.SectionID]any{}}
	for _, s := range append(ownSections(), sections...) {
		if err := c.reader.Define(s.name, s.defaults); err != nil {
			return nil, err
		}
	}
	return c, nil
}

// load reads the sources for the start of the program. It does so only once.
func (c *configuration) load() error {
	if c.initial != nil {
		return nil
	}
	values, err := c.reader.Read()
	if err != nil {
		return err
	}
	c.initial = values
	c.inForce.Init(values)
	return nil
}

// salvage is load for an [InspectCommand], after load has failed.
func (c *configuration) salvage() error {
	values, err := c.reader.Salvage()
	if err == nil {
		c.initial = values
		c.inForce.Init(values)
	}
	return err
}

func (c *configuration) public() *config.Store { return (*config.Store)(&c.inForce) }

// IsSet reports whether a source gave the key a value at the start of the program.
func (c *configuration) IsSet(key string) bool { return c.initial.IsSet(key) }
