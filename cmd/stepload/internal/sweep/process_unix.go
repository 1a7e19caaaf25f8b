//go:build unix

package sweep

import (
	"bytes"
	"context"
	"fmt"
	"io"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strconv"
	"strings"
	"syscall"
	"time"

	"stepcheck/projector/external"
)

// guard has args run if this process ends, in whatever way, before it has called release.
// A shell waits for a line on a pipe, which the kernel closes even after a SIGKILL.
func guard(args ...string) (release func(), err error) {
	cmd := external.Process(context.Background(), append([]string{"/bin/sh", "-c", `read -r released || exec "$@"`, "stepload-guard"}, args...))
	pipe, err := cmd.StdinPipe()
	if err == nil {
		err = cmd.Start()
	}
	if err != nil {
		return nil, fmt.Errorf("cannot start the process that cleans up after a crash: %w", err)
	}
	return func() {
		_, _ = io.WriteString(pipe, "\n") // it fails only if the guard is gone
		_ = cmd.Wait()
	}, nil
}

// guardGroup is the guard that stops a command's process group.
func guardGroup(cmd *exec.Cmd, grace time.Duration) (release func(), err error) {
	const script = `kill -s TERM -- "-$0"; left=$1
		while [ "$left" -gt 0 ]; do sleep 1; kill -s 0 -- "-$0" || exit; left=$((left - 1)); done
		kill -s KILL -- "-$0"`
	return guard("/bin/sh", "-c", script, strconv.Itoa(cmd.Process.Pid), strconv.Itoa(int(grace.Seconds())+1))
}

// groupLives reports whether any process of a command's group is left. Where /proc tells,
// zombies do not count: in a container with no init they stay for good, and hold nothing.
func groupLives(cmd *exec.Cmd) bool {
	if syscall.Kill(-cmd.Process.Pid, 0) != nil {
		return false
	}
	stats, _ := filepath.Glob("/proc/[0-9]*/stat") // the pattern is good
	return len(stats) == 0 || slices.ContainsFunc(stats, func(path string) bool {
		const state, group, threads = 0, 2, 17 // after the program's name
		stat, _ := os.ReadFile(path)           // it may have just gone
		fields := strings.Fields(string(stat[bytes.LastIndexByte(stat, ')')+1:]))
		return len(fields) > threads && fields[group] == strconv.Itoa(cmd.Process.Pid) && (fields[state] != "Z" || fields[threads] != "1")
	})
}
