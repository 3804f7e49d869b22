package kernel

import (
	"cmp"
	"errors"
	"fmt"
	"slices"
	"time"

	"go.uber.org/fx"

	"github.com/keelson/keelson/kernel/config"
	"github.com/keelson/keelson/lifecycle"
)

// Config provides a T whose fields are the keys of a configuration section, with the
// given defaults. Package [config] describes the fields and their tags.
func Config[T any](section string, defaults T) fx.Option { return provideConfig(section, defaults, "") }

// NamedConfig is [Config] for a type that serves several sections. It provides the T
// tagged name:"<section>".
func NamedConfig[T any](section string, defaults T) fx.Option {
	return provideConfig(section, defaults, nameTag(section))
}

func provideConfig[T any](name string, defaults T, tag string) fx.Option {
	decode := func(k *core, store *config.Store) (T, error) {
		value, err := config.Decode[T](store, name)
		k.origins.addConfig(value)
		return value, err
	}
	newLive := func(value T, k *core) *config.Live[T] {
		l := config.Fixed(value)
		k.origins.addConfig(l)
		return l
	}
	return fx.Provide(
		fx.Annotate(decode, fx.ResultTags(tag)),
		fx.Annotate(newLive, fx.ParamTags(tag), fx.ResultTags(tag)),
		fx.Annotated{Group: "kernel.sections", Target: func() section { return section{name, defaults} }},
	)
}

// Set gives a configuration key a value, over every other source. The value is of
// the key's type, or is the text for one. Of two for one key, the later wins.
func Set(key string, value any) fx.Option {
	return EditConfig(func(store *config.Store) error { return store.Set(key, value) })
}

// Default replaces the default of another module's key, for this program.
func Default(key string, value any) fx.Option {
	return EditConfig(func(store *config.Store) error { return store.SetDefault(key, value) })
}

// EditConfig calls f on the loaded configuration, before any of it is used. Edits,
// [Set] among them, apply in the order in which they are written.
func EditConfig(f func(*config.Store) error) fx.Option {
	// dig shuffles a group's values, but calls their constructors in order, and fx
	// provides sibling modules in order.
	return fx.Module("config", fx.Provide(fx.Annotated{Group: "kernel.edits", Target: func(k *core) edit {
		k.edits = append(k.edits, f)
		return edit{}
	}}))
}

type section struct {
	name     string
	defaults any
}

type edit struct{}

func (k *core) edit(store *config.Store) error {
	for _, f := range k.edits {
		if err := f(store); err != nil {
			return err
		}
	}
	return nil
}

// defineAll returns a store with the kernel's own sections and the given ones.
func defineAll(sections []section) (*config.Store, error) {
	slices.SortFunc(sections, func(a, b section) int {
		return cmp.Or(cmp.Compare(a.name, b.name), cmp.Compare(fmt.Sprintf("%T", a.defaults), fmt.Sprintf("%T", b.defaults)))
	})
	store := config.New()
	for _, s := range append([]section{
		{"start", startConfig{Timeout: lifecycle.DefaultStartLimit}},
		{"stop", stopConfig{Timeout: lifecycle.DefaultStopLimit, DrainDelay: 5 * time.Second}},
		{"log", logConfig{Level: "info", Format: "auto"}},
	}, sections...) {
		if err := store.Define(s.name, s.defaults); err != nil {
			return nil, err
		}
	}
	return store, nil
}

type startConfig struct {
	Timeout time.Duration `help:"limit on the whole start"`
}

func (c startConfig) Validate() error { return positive("start.timeout", c.Timeout) }

type stopConfig struct {
	Timeout    time.Duration `help:"limit on the whole stop, drain delay included"`
	DrainDelay time.Duration `help:"how long to keep serving, unready, after SIGTERM; unless set, only if there is a server"`
}

func (c stopConfig) Validate() error {
	if c.DrainDelay < 0 {
		return fmt.Errorf("stop.drain-delay must not be negative, and is %v", c.DrainDelay)
	}
	return positive("stop.timeout", c.Timeout)
}

func positive(key string, d time.Duration) error {
	if d <= 0 {
		return fmt.Errorf("%s must be positive, and is %v", key, d)
	}
	return nil
}

type logConfig struct {
	Level  string `oneof:"debug info warn error" help:"least level to log"`
	Format string `oneof:"auto console json" help:"auto is console on a terminal, and JSON otherwise"`
}

// ownConfig is the kernel's own sections.
type ownConfig struct {
	start startConfig
	stop  stopConfig
	log   logConfig
}

func (c *ownConfig) read(store *config.Store) error {
	if err := store.Validate(); err != nil {
		return err
	}
	var errs [3]error
	c.start, errs[0] = config.Decode[startConfig](store, "start")
	c.stop, errs[1] = config.Decode[stopConfig](store, "stop")
	c.log, errs[2] = config.Decode[logConfig](store, "log")
	if store.IsSet("stop.drain-delay") && c.stop.DrainDelay >= c.stop.Timeout {
		return fmt.Errorf("stop.drain-delay (%v) must be shorter than stop.timeout (%v), which includes it", c.stop.DrainDelay, c.stop.Timeout)
	}
	return errors.Join(errs[:]...)
}
