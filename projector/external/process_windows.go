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

// Terminate asks the group of a started [Process] to end, with Ctrl-Break.
func Terminate(cmd *exec.Cmd) error {
	return windows.GenerateConsoleCtrlEvent(windows.CTRL_BREAK_EVENT, uint32(cmd.Process.Pid))
}

// Kill ends a started [Process] and its descendants at once. It returns [os.ErrProcessDone] if it has exited.
func Kill(cmd *exec.Cmd) error {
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
