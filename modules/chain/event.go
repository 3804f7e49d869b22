package chain

// Command is an event that says something about the chain, and carries no payload. A plugin
// may define its own, best named "plugin/what", such as "index/ready".
type Command string

// The commands that change the chain's state.
const (
	// Connected opens a connection. It is ignored while one is open.
	Connected Command = "connected"
	// Disconnected closes a connection and turns the chain cold. It is ignored
	// while none is open.
	Disconnected Command = "disconnected"
	// Swept ends a sweep: the state has been read whole, and the chain is warm.
	Swept Command = "swept"
	// Cold turns the chain cold, connected or not, until the next Swept.
	Cold Command = "cold"
)

// Flush says that the source is waiting, in [Feed.Flush], for all earlier events to leave
// the chain. A plugin that holds any hands them on, and then this very event.
const Flush Command = "flush"

// State is what the chain knew when an event entered. Both fields start false.
type State struct {
	Connected bool
	Warm      bool
}

// after returns the state that a command leads to.
func (s State) after(command Command) State {
	switch command {
	case Connected:
		s.Connected = true
	case Disconnected:
		s = State{}
	case Swept:
		s.Warm = true
	case Cold:
		s.Warm = false
	}
	return s
}

// Event is a payload or a command on its way down the chain.
type Event[T any] struct {
	// Payload is zero for a command.
	Payload T
	// Command is empty for a payload.
	Command Command
	// State is set when the event enters. For a command, it includes that command's effect.
	State
	// DroppedBy names the first plugin that dropped or superseded the event.
	DroppedBy string
	// Cause is why the source's connection ended, for Disconnected. Else it is nil.
	Cause error

	flushed chan struct{} // gets a value when a Flush leaves the last plugin
}

// Live reports whether e is a payload that no plugin has dropped.
func (e Event[T]) Live() bool { return e.Command == "" && e.DroppedBy == "" }
