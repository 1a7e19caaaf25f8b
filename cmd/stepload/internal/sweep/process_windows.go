package sweep

import (
	"os/exec"
	"time"
)

// Windows has no guards: a sweep that is killed outright leaves its server running.

func guard(...string) (release func(), err error) { return func() {}, nil }

func guardGroup(*exec.Cmd, time.Duration) (release func(), err error) { return guard() }

// groupLives is false, since a group cannot be found once its leader is gone.
func groupLives(*exec.Cmd) bool { return false }
