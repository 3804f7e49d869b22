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
// Both layers drive each service through one state machine. The names with a capital
// are the values of [State]. Stopping and Waiting are three states each:
//
//	Pending ─▶ Starting ─ ready ─▶ Up            from Starting or Up:
//	              ▲                                ├ a task returns nil ──────────▶ Done
//	              │                                ├ asked to stop ─────▶ stopping ─▶ Stopped
//	              ├── blocked ◀── restarting ◀─────┤ asked to restart
//	              │      ▲                         ├ made to fail ──────▶ failing
//	              │      │                         └ Run returns unasked ─┐   │
//	              └── backing off ◀── checking ◀──────────────────────────┴───┘
//	                                     └ no restart is left ────────────────────▶ Failed
//
//	Stopping: Run has been cancelled, and is Abandoned unless it returns in time.
//	  stopping     no generation follows
//	  restarting   the next generation follows, and no failure is counted
//	  failing      by [Fail], a start timeout or a check; then as if Run had returned
//	Waiting: there is no generation.
//	  checking     is a dependency to blame? If not, the failure spends a restart
//	  backing off  for the delay of the restart [Policy]
//	  blocked      until the services that it is [After] are up
//
// A generation on [Standby] is Up, but runs no checks, and returns to Starting when its
// turn comes. [Yield] leads to restarting.
//
// A service passes over checking when the answer cannot matter or is known, as for a
// panic, and over blocked when nothing blocks it. With [NoRestart], or during the
// program's start, a failure leads straight to Failed.
//
// What each request does to a service:
//
//	State             Restart                     Stop, Detach
//	Pending           error                       stays Pending: it never ran
//	Starting, Up      cancels, then runs again    cancels and waits
//	Waiting           runs now, unless blocked    Stopped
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
