// Package singleuse defines an analyzer that finds services that cannot be restarted.
//
// # Analyzer singleuse
//
// singleuse: report a service that uses up a value which its next generation needs
//
// One call of Run is one generation, and a restart is the next call. A value that
// outlives a generation, in a field, a captured variable or a global, must still work
// in the next:
//
//	func (a *API) Run(ctx context.Context, ready func()) error {
//		context.AfterFunc(ctx, func() { a.server.Close() })
//		ready()
//		return a.server.ListenAndServe() // http.ErrServerClosed after a restart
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
// It is silent if each generation assigns a new value, or if the service has
// lifecycle.NoRestart, from its LifecycleOptions or a registration in its package.
package singleuse
