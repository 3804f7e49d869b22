// Package signalowner defines an analyzer that finds code which bypasses the kernel's
// ordered stop.
//
// # Analyzer signalowner
//
// signalowner: report a service or hook that listens for stop signals or exits the process
//
// The kernel stops services in order, after the drain delay. A service that listens
// for SIGINT or SIGTERM stops out of order, and one that exits skips every stop:
//
//	if err != nil {
//		log.Fatal(err) // nothing drains, and the service is not restarted
//	}
//
// Wait for the context in place of a signal, and return an error in place of os.Exit
// or a logger's Fatal. To end the program, call lifecycle.RequestStop or fx.Shutdowner.
//
// An fx hook is checked only in a package that imports Keelson.
package signalowner
