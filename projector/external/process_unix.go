//go:build unix

package external

import (
	"errors"
	"os"
	"os/exec"
	"syscall"
)

func ownGroup() *syscall.SysProcAttr { return &syscall.SysProcAttr{Setpgid: true} }

// Terminate asks the group of a started [Process] to end. It returns [os.ErrProcessDone] if none of the group is left.
func Terminate(cmd *exec.Cmd) error { return signal(cmd.Process.Pid, syscall.SIGTERM) }

// Kill is Terminate at once. It also reaches what the program left running when it exited.
func Kill(cmd *exec.Cmd) error { return signal(cmd.Process.Pid, syscall.SIGKILL) }

func signal(group int, s syscall.Signal) error {
	err := syscall.Kill(-group, s)
	if errors.Is(err, syscall.ESRCH) {
		return os.ErrProcessDone
	}
	return err
}
