// Package ready defines an analyzer that finds services that never become ready.
//
// # Analyzer ready
//
// ready: report a service that never calls or passes on ready
//
// The start waits for each service to call ready, and fails if one does not:
//
//	func (w *Watcher) Run(ctx context.Context, ready func()) error {
//		<-ctx.Done()
//		return nil
//	}
//
// Call ready once the service can do its job, or register one that is meant to finish
// with lifecycle.Task. A Run that can finish by itself may be a task, so it is
// reported only where it is seen to be registered as something else.
package ready
