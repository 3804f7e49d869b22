// Package lostserve defines an analyzer that finds servers whose failure nobody notices.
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
// A server is recognized in any framework: it is a call that reaches net/http's or
// gRPC's Serve, or a loop around a listener's Accept.
//
// Make the server a service, or pass its failure to fx.Shutdowner. The analyzer is
// silent if anything is done with the error, even if it is only logged, and if the
// goroutine goes on to tell someone that serving has ended.
package lostserve
