//go:build !unix

package logsink

// SurviveClosedOutput does nothing, since only Unix has SIGPIPE.
func SurviveClosedOutput() {}
