//go:build !linux

package main

func diskFaults(p *process, _ int, _ string) []fault {
	p.t.Log("NO DISK IS FILLED, since that needs Linux")
	return nil
}
