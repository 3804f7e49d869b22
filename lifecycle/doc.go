// Package lifecycle starts, watches, restarts and stops the parts of a
// long-running program. It needs only the standard library and package probes.
//
// A [Service] is a function, and one call of it is one generation. Two layers
// run services, and differ in what a failure means. Registered with a
// [Controller], a service is required: the program is ready only while it is
// up, and stops if it gives up. Attached to a [Supervisor], it is optional: its
// failure is reported and the rest carry on. Other code reaches what the
// current generation has built through a [Handle].
//
// Both layers drive each service through one state machine:
//
//	                 ready                asked to stop            returns
//	Pending ─▶ Starting ─▶ Up ───────────────▶ Stopping ─────────────▶ Stopped
//	            ▲  │ │     │                    │    │ deadline
//	   backoff, │  │ │     │ fails              │    └───────────────▶ Abandoned
//	   and its  │  │ ▼     ▼                    │ returns, for a restart
//	   needs up └──┼─ Waiting ◀─────────────────┘
//	               │     └── restart limit reached ──────────────────▶ Failed
//	               └── a task returns nil ───────────────────────────▶ Done
//
// What each request does to a service:
//
//	State             Restart                     Stop, Detach
//	Pending           error                       stays Pending: it never ran
//	Starting, Up      cancels, then runs again    cancels and waits
//	Waiting           runs now                    Stopped
//	Stopping          joins the one under way     waits, to the earlier deadline
//	Done, Failed      runs again                  nothing
//	Abandoned         error while its Run lives   nothing
//	Stopped           error                       nothing
//
// A Controller as a whole goes Pending, Starting, Up, Stopping, Stopped, and can
// then start again. Register and Configure need it Pending or Stopped, Restart
// needs it Up, and Stop works in any state.
//
// Every goroutine of a service carries the pprof labels "lifecycle" (see
// [Controller.ID]), "service" and, under a supervisor, "child".
package lifecycle
