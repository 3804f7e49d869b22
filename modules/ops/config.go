package ops

import (
	"errors"
	"strings"
	"time"
	"unicode"

	"github.com/keelson/keelson/kernel/config"
	"github.com/keelson/keelson/modules/serving"
)

// Config is the section "ops".
type Config struct {
	Listen          string        `help:"host:port, unix:PATH or systemd:NAME for probes, status and metrics; empty serves nothing"`
	AdminToken      config.Secret `help:"bearer token for the controls, such as restart and reload; empty turns them off"`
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
	errs := []error{
		serving.ValidateAddress("ops.listen", c.Listen),
		serving.Positive("ops.read-timeout", c.ReadTimeout),
		serving.Positive("ops.write-timeout", c.WriteTimeout),
		serving.Positive("ops.shutdown-timeout", c.ShutdownTimeout),
	}
	if token := string(c.AdminToken); token != strings.TrimSpace(token) || strings.ContainsFunc(token, unicode.IsControl) {
		errs = append(errs, errors.New("ops.admin-token has a control character or white space at an end, which no request could carry"))
	}
	return errors.Join(errs...)
}

func (c Config) socket() serving.Config {
	socket := serving.DefaultConfig("ops")
	socket.Listen, socket.RestartDrain, socket.StopDrain = c.Listen, c.ShutdownTimeout, c.ShutdownTimeout
	return socket
}

func (c Config) withoutToken() Config {
	c.AdminToken = ""
	return c
}
