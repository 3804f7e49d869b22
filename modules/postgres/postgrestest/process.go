package postgrestest

import (
	"os"
	"os/exec"
	"runtime"
	"syscall"
	"time"
)

// process is one of PostgreSQL's programs, which writes its output to a file.
type process struct {
	cmd    *exec.Cmd
	log    string
	exited chan struct{}
	err    error // it is set before exited is closed
}

func startProcess(dir, program string, args ...string) (*process, error) {
	log, err := os.CreateTemp(dir, "log")
	if err != nil {
		return nil, err
	}
	defer log.Close()
	cmd := exec.Command(program, args...)
	cmd.Dir, cmd.Stdout, cmd.Stderr = dir, log, log
	if err := confine(cmd); err != nil {
		return nil, err
	}
	p := &process{cmd: cmd, log: log.Name(), exited: make(chan struct{})}
	started := make(chan error)
	go func() {
		defer close(p.exited)
		// Linux ends the process with the thread that started it, so that thread has to stay.
		runtime.LockOSThread()
		defer runtime.UnlockOSThread()
		err := cmd.Start()
		started <- err
		if err == nil {
			p.err = cmd.Wait()
		}
	}()
	return p, <-started
}

func (p *process) wait() error {
	<-p.exited
	return p.err
}

func (p *process) hasExited() bool {
	select {
	case <-p.exited:
		return true
	default:
		return false
	}
}

// stop asks for what PostgreSQL calls a fast shutdown, and waits for it.
func (p *process) stop() {
	if err := p.cmd.Process.Signal(os.Interrupt); err != nil {
		_ = p.cmd.Process.Kill() // it has exited, or this system has no signals
	}
	// A server that is recovering from a crash can miss that request, but not one for an immediate shutdown.
	defer time.AfterFunc(10*time.Second, func() { _ = p.cmd.Process.Signal(syscall.SIGQUIT) }).Stop()
	<-p.exited
}

func (p *process) output() string {
	text, _ := os.ReadFile(p.log) // it only adds to an error
	return string(text)
}
