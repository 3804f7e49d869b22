package systemd

import (
	"fmt"
	"os"
	"strings"
	"time"

	"github.com/coreos/go-systemd/v22/daemon"
)

// Config is what systemd tells the process that it starts. It has no configuration keys.
type Config struct {
	// Socket is the path, or '@' and the abstract name, of systemd's datagram socket.
	// Empty means that systemd is not listening.
	Socket string
	// Watchdog is the unit's WatchdogSec, or zero.
	Watchdog time.Duration
}

// ConfigFromEnvironment reads NOTIFY_SOCKET, WATCHDOG_USEC and WATCHDOG_PID.
func ConfigFromEnvironment() (Config, error) {
	socket := os.Getenv("NOTIFY_SOCKET")
	if socket == "" {
		return Config{}, nil
	}
	if !strings.HasPrefix(socket, "/") && !strings.HasPrefix(socket, "@") {
		return Config{}, fmt.Errorf("NOTIFY_SOCKET must be a Unix socket, beginning with / or @, and is %q", socket)
	}
	watchdog, err := daemon.SdWatchdogEnabled(false)
	return Config{Socket: socket, Watchdog: watchdog}, err
}
