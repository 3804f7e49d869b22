// Package singleuse defines an analyzer that finds services that cannot be restarted.
//
// # Analyzer singleuse
//
// singleuse: report a service that uses up a value which its next run needs
//
// A restart is the next call of Run. A value that outlives the call, in a field, a
// captured variable or a global, must still work then:
//
//	func (a *API) Run(ctx context.Context, ready func()) error {
//		context.AfterFunc(ctx, func() { a.server.Close() })
//		ready()
//		return a.server.ListenAndServe() // http.ErrServerClosed from the second run on
//	}
//
// Build such a value in Run. The analyzer knows HTTP, gRPC and NATS servers,
// listeners, connections, files, channels, tickers, commands, cancel functions, a
// sync.Once around the start, and Prometheus registries. A directive adds a type,
// and may name the methods that use it up:
//
//	//keelson:singleuse Consume
//	type Stream struct{ ... }
//
// It is silent if the run assigns the value anew, or if the service has
// lifecycle.NoRestart, from its LifecycleOptions or a registration in its package.
package singleuse
