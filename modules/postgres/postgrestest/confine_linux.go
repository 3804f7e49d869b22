package postgrestest

import (
	"os"
	"os/exec"
	"syscall"
)

// nobody is the user and the group of that name.
const nobody = 65534

// confine makes cmd end with this process, even if that is killed. PostgreSQL refuses to run as
// root, so in that case, as in a container, cmd and its folder are given to another user.
func confine(cmd *exec.Cmd) error {
	cmd.SysProcAttr = &syscall.SysProcAttr{Pdeathsig: syscall.SIGQUIT, Setpgid: true}
	if os.Geteuid() != 0 {
		return nil
	}
	cmd.SysProcAttr.Credential = &syscall.Credential{Uid: nobody, Gid: nobody}
	return os.Chown(cmd.Dir, nobody, nobody)
}
