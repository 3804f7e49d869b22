package serving

import (
	"errors"
	"fmt"
	"net"
	"os"
	"slices"
	"strings"
	"sync"

	"github.com/coreos/go-systemd/v22/activation"
)

// inherited is the descriptors that systemd has passed. They belong to the process, so
// they are package-level state. Taking them as the program loads marks them close-on-exec
// before any child process can be started. The environment is left as it is, for other
// code that reads it: a child ignores it, since LISTEN_PID is not its own.
var inherited = struct {
	files []*os.File

	mu    sync.Mutex // guards inUse
	inUse map[*os.File]bool
}{files: activation.Files(false), inUse: map[*os.File]bool{}}

// SystemdSockets returns the listening sockets that systemd has passed under a
// FileDescriptorName. Closing one leaves systemd's own open, so connections wait in its
// backlog. Until then it is refused to any other caller.
func SystemdSockets(name string) ([]net.Listener, error) {
	var listeners []net.Listener
	var names []string
	for _, file := range inherited.files {
		names = append(names, file.Name())
		if file.Name() != name {
			continue
		}
		l, err := inherit(file)
		if err != nil {
			for _, other := range listeners {
				other.Close()
			}
			return nil, err
		}
		listeners = append(listeners, l)
	}
	switch {
	case len(names) == 0:
		return nil, errors.New("systemd has passed no socket to this process, so it was not started by a socket unit")
	case len(listeners) == 0:
		slices.Sort(names)
		return nil, fmt.Errorf("systemd has passed no socket with that FileDescriptorName, only %s", strings.Join(slices.Compact(names), ", "))
	}
	return listeners, nil
}

func inherit(file *os.File) (net.Listener, error) {
	inherited.mu.Lock()
	defer inherited.mu.Unlock()
	if inherited.inUse[file] {
		return nil, errors.New("another server of this program is using that socket")
	}
	l, err := net.FileListener(file)
	if err != nil {
		return nil, fmt.Errorf("it is not a socket of ListenStream: %w", rootCause(err))
	}
	inherited.inUse[file] = true
	return &inheritedListener{netListener: l.(netListener), file: file}, nil
}

type inheritedListener struct {
	netListener
	file    *os.File
	release sync.Once
}

func (l *inheritedListener) Close() error {
	l.release.Do(func() {
		inherited.mu.Lock()
		defer inherited.mu.Unlock()
		delete(inherited.inUse, l.file)
	})
	return l.netListener.Close()
}
