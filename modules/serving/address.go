package serving

import (
	"fmt"
	"net"
	"strconv"
	"strings"
	"syscall"
)

// SystemdNetwork is what [SplitAddress] returns for "systemd:NAME". It cannot be dialled.
const SystemdNetwork = "systemd"

// SplitAddress turns "host:port" or "unix:PATH" into the arguments of [net.Dial], and
// "systemd:NAME" into [SystemdNetwork] and the name.
func SplitAddress(listen string) (network, address string) {
	if path, isUnix := strings.CutPrefix(listen, "unix:"); isUnix {
		return "unix", strings.TrimPrefix(path, "//")
	}
	if name, isSystemd := strings.CutPrefix(listen, "systemd:"); isSystemd {
		return SystemdNetwork, name
	}
	return "tcp", listen
}

// ValidateAddress reports what is wrong with the value of a key that holds "host:port",
// "unix:PATH", "systemd:NAME" or nothing.
func ValidateAddress(key, listen string) error {
	const maxPath = len(syscall.RawSockaddrUnix{}.Path) - 1
	network, address := SplitAddress(listen)
	switch {
	case network == "unix" && (address == "" || len(address) > maxPath):
		return fmt.Errorf("%s needs a path of 1 to %d bytes after \"unix:\", and is %q", key, maxPath, listen)
	case network == SystemdNetwork && address == "":
		return fmt.Errorf("%s needs the socket's FileDescriptorName after \"systemd:\"", key)
	case network != "tcp" || listen == "":
		return nil
	}
	host, port, err := net.SplitHostPort(address)
	if err != nil || strings.ContainsAny(host, "/ \t") || strings.HasPrefix(port, "/") {
		return fmt.Errorf("%s must be host:port, :port, unix:PATH or systemd:NAME, and is %q", key, listen)
	}
	if _, err := strconv.ParseUint(port, 10, 16); err != nil {
		return fmt.Errorf("%s needs a port from 0 to 65535, and is %q", key, listen)
	}
	return nil
}

// formatAddress is the inverse of SplitAddress.
func formatAddress(addr net.Addr) string {
	if addr.Network() == "unix" {
		return "unix:" + addr.String()
	}
	return addr.String()
}
