//go:build unix

package external

import (
	"errors"
	"os"
	"os/exec"
	"syscall"
)

func ownGroup() *syscall.SysProcAttr { return &syscall.SysProcAttr{Setpgid: true} }

func terminate(group int) error { return signal(group, syscall.SIGTERM) }

func kill(cmd *exec.Cmd) error { return signal(cmd.Process.Pid, syscall.SIGKILL) }

func signal(group int, s syscall.Signal) error {
	err := syscall.Kill(-group, s)
	if errors.Is(err, syscall.ESRCH) {
		return os.ErrProcessDone
	}
	return err
}
