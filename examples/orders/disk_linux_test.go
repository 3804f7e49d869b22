package main

import (
	"os"
	"path/filepath"
	"syscall"
)

// diskFaults puts a process's store, in dir, on a small disk of its own. The fault is that
// something else fills that disk.
func diskFaults(p *process, number int, dir string) []fault {
	disk := filepath.Join(p.dir, dir)
	must(p.t, os.Mkdir(disk, 0o700))
	if err := syscall.Mount("tmpfs", disk, "tmpfs", 0, "size=512m"); err != nil {
		p.t.Logf("NO DISK IS FILLED, since none can be mounted (%v): try `unshare -rm make soak`", err)
		return nil
	}
	p.t.Cleanup(func() { must(p.t, syscall.Unmount(disk, syscall.MNT_DETACH)) })
	return []fault{{p.program + " disk full", number, func() func() {
		filler, err := os.Create(filepath.Join(disk, "filler"))
		must(p.t, err)
		defer filler.Close()
		for size := 1 << 20; size > 0; {
			if _, err := filler.Write(make([]byte, size)); err != nil {
				size /= 16
			}
		}
		return func() { must(p.t, os.Remove(filler.Name())) }
	}}}
}
