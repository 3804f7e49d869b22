// Package startctx defines an analyzer that finds work tied to an OnStart context.
//
// # Analyzer startctx
//
// startctx: report an OnStart context that is used after its hook returns
//
// The context of an fx OnStart hook ends with the start's time limit, and so does
// any work that depends on it:
//
//	OnStart: func(ctx context.Context) error {
//		go poller.Run(ctx) // stops 15 seconds into the program's life
//		return nil
//	},
//
// The analyzer reports the context, or one derived from it, when it is stored or is
// used by a goroutine that the hook does not wait for. Give the work a context from
// context.WithoutCancel, and cancel that in OnStop.
//
// Hooks in bridge.Service and lifecycle.Hooks are exempt: their context lasts until
// the service is stopped.
package startctx
