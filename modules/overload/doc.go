// Package overload keeps a server useful when it is offered more than it can do. The HTTP
// and gRPC servers and the gateway use it by default, and so can a server of your own.
//
// A [Limiter] belongs to one server, and bounds three things.
//
// Calls. Nothing is refused until there is a queue, and there are two places for one. When
// the CPU is short, calls wait in Go's scheduler, before any handler sees them. When a
// dependency is saturated, they wait inside the handlers of a [Route]. The limiter watches
// both, and then refuses just enough calls to keep the wait short. See [Call.Admit].
//
// Request bytes. Large requests share a budget and wait for their turn, while small ones
// pass. See [Call.Reserve].
//
// Connections. All servers of the process together leave a reserve of descriptors, and
// close idle connections to make room for new ones. See [Limiter.AddConn].
//
// A limiter has nothing to start or stop: the calls themselves do its work.
package overload
