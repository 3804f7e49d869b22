// Package lostserve defines an analyzer that finds servers whose failure goes unseen.
//
// # Analyzer lostserve
//
// lostserve: report a start hook that serves in a goroutine and drops the error
//
// If the port is taken or the listener breaks, the program runs on without its server:
//
//	OnStart: func(context.Context) error {
//		go server.ListenAndServe()
//		return nil
//	},
//
// Make the server a service, or pass its failure to fx.Shutdowner. The analyzer is
// silent if anything is done with the error, even if it is only logged, and if the
// goroutine goes on to tell someone that serving has ended.
package lostserve
