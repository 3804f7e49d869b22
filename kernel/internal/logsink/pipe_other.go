//go:build !unix

package logsink

// SurviveClosedOutput does nothing, since only Unix has SIGPIPE.
func SurviveClosedOutput() {}

// DiscardSIGPIPE does nothing, since only Unix has SIGPIPE.
func DiscardSIGPIPE() (release func()) { return func() {} }
