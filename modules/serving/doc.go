// Package serving is what a network server needs beside its protocol: a listening socket
// that is kept across restarts, a drain that cuts no call, TLS from files, the client's
// address behind a proxy, and request ids. The HTTP, gRPC and ops servers run on it, and
// so can yours.
//
// A service keeps one [Listener] for its whole life. Its Run is one call of
// [Listener.RunTCP], of [Listener.RunHTTP], or of [Listener.Run] for a library that has
// its own accept loop. When a generation is asked to end, it drains:
//
//  1. It stops accepting, and closes [Draining].
//  2. A connection whose next request a shutdown would drop gets 250 ms to send it, or
//     a second in a restart.
//  3. [Server.Shutdown] asks the peers to leave. Calls in flight finish with live
//     contexts, and a connection that has none is closed after 250 ms.
//  4. At the deadline the connections are closed and the calls are cancelled.
//
// If no generation can follow, the socket is closed, and Run returns after the drain.
// Otherwise the socket stays open, and Run returns after the first step. The next
// generation then serves new connections while the old calls finish in the background.
// They can still use handles, and a stop of the service waits for them.
package serving
