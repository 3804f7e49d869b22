// Package echopb is the gRPC service that the tests of the servers call.
package echopb
