// Package serving is what the HTTP, gRPC and ops servers share: a listening socket
// that outlives restarts, the drain, TLS from files, and the context of a request.
//
// A service keeps one [Listener] for its whole life, and its Run is one call of
// [Listener.Run], or of [Listener.RunHTTP] if it speaks HTTP. When a generation is to
// end, for whatever reason, it drains:
//
//  1. It stops accepting, and closes [Draining]. The socket stays open if another
//     generation may follow, so that new connections wait in its backlog.
//  2. A connection whose next request a shutdown would drop gets [Allowance] to send it.
//  3. [Server.Shutdown] asks the peers to leave. Calls in flight finish with live
//     contexts, and a connection that has none is closed after Allowance.
//  4. At the deadline the raw connections are closed and the calls are cancelled.
package serving
