package external

import (
	"context"
	"os"
	"os/exec"
	"strconv"
	"syscall"

	"golang.org/x/sys/windows"
)

func ownGroup() *syscall.SysProcAttr {
	return &syscall.SysProcAttr{CreationFlags: windows.CREATE_NEW_PROCESS_GROUP}
}

func terminate(group int) error {
	return windows.GenerateConsoleCtrlEvent(windows.CTRL_BREAK_EVENT, uint32(group))
}

func kill(cmd *exec.Cmd) error {
	// The handle is gone once the process has been waited for, and its id may then be another's.
	var treeErr error
	err := cmd.Process.WithHandle(func(uintptr) {
		treeErr = exec.CommandContext(context.Background(), "taskkill", "/T", "/F", "/PID", strconv.Itoa(cmd.Process.Pid)).Run()
	})
	switch {
	case err != nil:
		return os.ErrProcessDone
	case treeErr != nil:
		return cmd.Process.Kill()
	}
	return nil
}
