//go:build !linux

package postgrestest

import "os/exec"

func confine(*exec.Cmd) error { return nil }
