//go:build !linux && !darwin && !freebsd

package natsserver

func freeDisk(string) (bytes int64, known bool) { return 0, false }
