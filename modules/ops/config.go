package ops

import (
	"errors"
	"fmt"
	"strings"
	"time"
	"unicode"

	"github.com/keelson/keelson/kernel/config"
)

// Config is the section "ops".
type Config struct {
	Listen          string        `help:"host:port or unix:PATH for probes, status and metrics; empty serves nothing"`
	AdminToken      config.Secret `help:"bearer token for restarting a service and changing the log level; empty turns both off"`
	ReadTimeout     time.Duration `help:"limit on reading a request"`
	WriteTimeout    time.Duration `help:"limit on writing an answer"`
	ShutdownTimeout time.Duration `help:"how long requests in flight get when the server stops"`
}

// DefaultConfig returns the defaults.
func DefaultConfig() Config {
	return Config{Listen: "127.0.0.1:8081", ReadTimeout: 5 * time.Second, WriteTimeout: 10 * time.Second, ShutdownTimeout: 5 * time.Second}
}

// Validate reports all that is wrong.
func (c Config) Validate() error {
	var errs []error
	for _, limit := range []struct {
		key string
		d   time.Duration
	}{{"read-timeout", c.ReadTimeout}, {"write-timeout", c.WriteTimeout}, {"shutdown-timeout", c.ShutdownTimeout}} {
		if limit.d <= 0 {
			errs = append(errs, fmt.Errorf("ops.%s must be positive, and is %v", limit.key, limit.d))
		}
	}
	if token := string(c.AdminToken); token != strings.TrimSpace(token) || strings.ContainsFunc(token, unicode.IsControl) {
		errs = append(errs, errors.New("ops.admin-token has a control character or white space at an end, which no request could carry"))
	}
	return errors.Join(errs...)
}
