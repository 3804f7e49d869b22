package kernel

import (
	"errors"
	"fmt"
	"time"

	"github.com/keelson/keelson/kernel/config"
	"github.com/keelson/keelson/kernel/internal/live"
	"github.com/keelson/keelson/kernel/internal/settings"
	"github.com/keelson/keelson/lifecycle"
)

// ownSections returns the kernel's own sections, with their defaults.
func ownSections() []section {
	return []section{
		{"start", startConfig{Timeout: lifecycle.DefaultStartLimit}},
		{"stop", stopConfig{Timeout: lifecycle.DefaultStopLimit, DrainDelay: 5 * time.Second}},
		{"reload", reloadConfig{Timeout: 20 * time.Second}},
		{"log", logConfig{Level: "info", Format: "auto"}},
	}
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

type reloadConfig struct {
	Timeout time.Duration `help:"how long a service has to come up on new values; start.timeout also applies"`
}

func (c reloadConfig) Validate() error { return positive("reload.timeout", c.Timeout) }

func positive(key string, d time.Duration) error {
	if d <= 0 {
		return fmt.Errorf("%s must be positive, and is %v", key, d)
	}
	return nil
}

type logConfig struct {
	Level  string `oneof:"debug info warn error" help:"least level to log"`
	Format string `live:"false" oneof:"auto console json" help:"auto is console on a terminal, and JSON otherwise"`
}

// ownConfig is the kernel's own sections.
type ownConfig struct {
	start  startConfig
	stop   stopConfig
	log    logConfig
	reload reloadConfig

	// Whether a source has given the key a value. The defaults give way to other limits.
	startTimeoutSet, stopTimeoutSet, drainDelaySet bool
}

// read loads the configuration, unless Main has already, and takes the kernel's sections
// from it.
func (c *ownConfig) read(store *configuration) error {
	if err := store.load(); err != nil {
		return err
	}
	return c.decode(store.initial)
}

func (c *ownConfig) decode(values *settings.Values) error {
	store := new(config.Store)
	(*live.Store)(store).Init(values)
	var errs [4]error
	c.start, errs[0] = config.Decode[startConfig](store, "start")
	c.stop, errs[1] = config.Decode[stopConfig](store, "stop")
	c.log, errs[2] = config.Decode[logConfig](store, "log")
	c.reload, errs[3] = config.Decode[reloadConfig](store, "reload")
	c.startTimeoutSet, c.stopTimeoutSet, c.drainDelaySet = store.IsSet("start.timeout"), store.IsSet("stop.timeout"), store.IsSet("stop.drain-delay")
	if c.drainDelaySet && c.stop.DrainDelay >= c.stop.Timeout {
		return fmt.Errorf("stop.drain-delay (%v) must be shorter than stop.timeout (%v), which includes it", c.stop.DrainDelay, c.stop.Timeout)
	}
	return errors.Join(errs[:]...)
}
