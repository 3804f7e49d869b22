package natsclient

import (
	"errors"
	"fmt"
	"net/url"
	"slices"
	"strconv"
	"strings"
	"time"

	"github.com/keelson/keelson/kernel/config"
)

// Config is the client's part of the section "nats". Start from [DefaultConfig].
type Config struct {
	URL  config.URL `help:"servers to connect to, separated by commas; empty means the embedded server"`
	Name string     `help:"the connection's name on the server; empty means the program's"`

	User      string        `help:"user to connect as, with nats.password"`
	Password  config.Secret `help:"password of nats.user"`
	Token     config.Secret `help:"token to connect with"`
	CredsFile string        `help:"credentials file that holds a user's JWT and seed"`
	NkeyFile  string        `help:"file that holds an nkey seed"`
	TLS       TLS

	Domain      string `live:"false" help:"JetStream domain to use, such as the hub's when connected to a leaf node; empty means the server's own"`
	InboxPrefix string `help:"start of the subjects on which answers arrive, for a user who may not subscribe to _INBOX"`

	Replicas        int           `help:"copies of each stream and bucket that the program creates, from 1 to 5"`
	StartUnready    bool          `help:"come up at once, live and unready, and wait for the broker however long it takes"`
	Optional        bool          `live:"false" help:"start without the broker, and stay ready, degraded, while it is away; for a program that only writes to an outbox"`
	PingInterval    time.Duration `help:"time between pings; a broker that sends nothing through two of them is lost"`
	ReconnectBuffer config.Size   `help:"how much may be published while reconnecting, to be sent later; 0 refuses such publishes"`
}

// TLS secures the connection to nats.url. A tls:// URL is enough for a server whose
// certificate the system trusts. The files are read again for each connection.
type TLS struct {
	CAFile         string `koanf:"ca-file" help:"certificates to trust instead of the system's"`
	CertFile       string `help:"client certificate"`
	KeyFile        string `help:"key of the client certificate"`
	HandshakeFirst bool   `help:"begin with the TLS handshake, for a server that does"`
}

// DefaultConfig returns the defaults.
func DefaultConfig() Config {
	return Config{Replicas: 1, PingInterval: 5 * time.Second, ReconnectBuffer: 8 << 20}
}

// Validate reports a setting that cannot work.
func (c Config) Validate() error {
	ways := slices.DeleteFunc([]string{c.User, string(c.Token), c.CredsFile, c.NkeyFile}, func(s string) bool { return s == "" })
	switch {
	case len(ways) > 1:
		return errors.New("set only one of nats.user, nats.token, nats.creds-file and nats.nkey-file")
	case c.Password != "" && c.User == "":
		return errors.New("nats.password needs nats.user")
	case (c.TLS.CertFile == "") != (c.TLS.KeyFile == ""):
		return errors.New("nats.tls.cert-file and nats.tls.key-file need each other")
	case strings.ContainsAny(c.Domain, ".*> \t\r\n"):
		return fmt.Errorf("nats.domain must be one word with no dot or wildcard, and is %q", c.Domain)
	case c.InboxPrefix != "" && (strings.ContainsAny(c.InboxPrefix, "*> \t\r\n") || slices.Contains(strings.Split(c.InboxPrefix, "."), "")):
		return fmt.Errorf("nats.inbox-prefix must be a subject with no wildcard and no dot at its end, such as _INBOX_app, and is %q", c.InboxPrefix)
	case c.Replicas < 1 || c.Replicas > 5:
		return fmt.Errorf("nats.replicas must be from 1 to 5, and is %d", c.Replicas)
	case c.PingInterval <= 0:
		return fmt.Errorf("nats.ping-interval must be positive, and is %v", c.PingInterval)
	case c.ReconnectBuffer < 0:
		return fmt.Errorf("nats.reconnect-buffer must not be negative, and is %v", c.ReconnectBuffer)
	}
	return c.checkURL()
}

// checkURL quotes neither the URL nor the parser's error: a password that has broken the
// URL cannot be told from the rest of it.
func (c Config) checkURL() error {
	if c.URL == "" {
		return nil
	}
	webSocket := map[bool]bool{}
	for i, server := range strings.Split(string(c.URL), ",") {
		server = strings.TrimSpace(server)
		scheme, _, explicit := strings.Cut(server, "://")
		if explicit {
			webSocket[strings.HasPrefix(strings.ToLower(scheme), "ws")] = true
		} else {
			server = "nats://" + server
		}
		// After a comma in a password, its first half would be dialled as a host.
		if malformed(server) || i > 0 && !explicit && strings.Contains(server, "@") {
			return errors.New("nats.url must be one or more URLs such as nats://host:4222, separated by commas, with any punctuation in credentials percent-encoded")
		}
	}
	if len(webSocket) > 1 {
		return errors.New("nats.url cannot mix ws:// or wss:// with nats:// or tls://")
	}
	return nil
}

func malformed(server string) bool {
	u, err := url.Parse(server)
	if err != nil || u.Hostname() == "" || !slices.Contains([]string{"nats", "tls", "ws", "wss"}, u.Scheme) {
		return true
	}
	if strings.Contains(u.Path+u.RawQuery+u.Fragment, "@") { // credentials were read as the host
		return true
	}
	port, err := strconv.ParseUint(u.Port(), 10, 16)
	return u.Port() != "" && (err != nil || port == 0)
}
