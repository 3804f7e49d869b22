// Package blockinghook defines an analyzer that finds start hooks that do not return.
//
// # Analyzer blockinghook
//
// blockinghook: report a start hook that blocks because it serves or loops
//
// Hooks start one at a time. One that does not return holds up the rest, until the
// start runs out of time and the program exits:
//
//	OnStart: func(context.Context) error {
//		return server.ListenAndServe()
//	},
//
// The analyzer reports a call that serves, a loop that only a stop or a failure can
// end, and a bare wait for the context, in the hook, in what it calls or in what an
// adapter wraps. Make the work a service, or move it to a goroutine that OnStop ends.
package blockinghook
