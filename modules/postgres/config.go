package postgres

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"strings"
	"time"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgxpool"

	"github.com/keelson/keelson/kernel/config"
)

// Config is the section "postgres".
type Config struct {
	URL      config.URL    `help:"the database, as a URL or a connection string with any of pgx's parameters"`
	User     string        `help:"user to connect as, instead of the one in postgres.url"`
	Password config.Secret `help:"password to connect with, instead of the one in postgres.url"`

	MaxConnections int32 `help:"size of the pool, unless postgres.url has pool_max_conns"`
	Migrate        bool  `live:"false" help:"apply pending migrations at the start; otherwise only the migrate command does"`
}

// DefaultConfig returns the defaults.
func DefaultConfig() Config { return Config{MaxConnections: 10, Migrate: true} }

const (
	defaultConnectTimeout = 5 * time.Second
	// defaultPingTimeout is for the pool's ping of a connection that has been idle. pgx has no
	// limit, so one that has died silently would hold its caller until TCP gives up.
	defaultPingTimeout = 2 * time.Second
)

var errNoURL = errors.New("there is no database: set --postgres.url")

// Validate reports a setting that cannot work.
func (c Config) Validate() error {
	if c.MaxConnections < 1 {
		return fmt.Errorf("postgres.max-connections must be at least 1, and is %d", c.MaxConnections)
	}
	if c.URL == "" {
		return nil // commands that use no database must still run
	}
	_, err := c.parse()
	return err
}

// parse returns the settings of a pool. It reads the certificates that the URL names.
func (c Config) parse() (*pgxpool.Config, error) {
	if c.URL == "" {
		return nil, errNoURL
	}
	settings, err := pgxpool.ParseConfig(string(c.URL))
	if err != nil {
		// The parser quotes the URL, and cannot always mask a password that has broken it.
		parts := strings.Split(err.Error(), "`: ")
		reason := parts[len(parts)-1]
		if strings.HasPrefix(reason, "failed to parse as") {
			reason = "it must look like postgres://user@host:5432/name, with any punctuation in credentials percent-encoded"
		}
		return nil, fmt.Errorf("postgres.url: %s", reason)
	}
	conn := settings.ConnConfig
	conn.User = cmp.Or(c.User, conn.User)
	conn.Password = cmp.Or(string(c.Password), conn.Password)
	conn.ConnectTimeout = cmp.Or(conn.ConnectTimeout, defaultConnectTimeout)
	if !c.sets("pool_max_conns") {
		settings.MaxConns = c.MaxConnections
	}
	// Without jitter, the connections of a whole fleet are renewed at the same moment.
	settings.MaxConnLifetimeJitter = cmp.Or(settings.MaxConnLifetimeJitter, settings.MaxConnLifetime/10)
	settings.PingTimeout = cmp.Or(settings.PingTimeout, defaultPingTimeout)
	settings.BeforeConnect = func(_ context.Context, conn *pgx.ConnConfig) error {
		c.rereadFiles(conn)
		return nil
	}
	return settings, nil
}

// rereadFiles gives conn what the files that the URL names hold now. Files that cannot be used,
// as when only one of a pair has been replaced, leave it as it is.
func (c Config) rereadFiles(conn *pgx.ConnConfig) {
	if latest, err := c.parse(); err == nil {
		conn.TLSConfig, conn.Fallbacks, conn.Password = latest.ConnConfig.TLSConfig, latest.ConnConfig.Fallbacks, latest.ConnConfig.Password
	}
}

func (c Config) sets(parameter string) bool { return strings.Contains(string(c.URL), parameter) }
