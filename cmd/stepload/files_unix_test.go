//go:build unix

package main

import (
	"io/fs"
	"os"
	"os/signal"
	"strings"
	"syscall"
	"testing"

	"github.com/samber/lo"
)

func TestASecondWriterIsRefusedAndAHangUpKeepsTheRun(t *testing.T) {
	r := newRig(t)
	// Under nohup the program would ignore the hang-up. A signal that the test handles is not inherited as ignored.
	hangUps := make(chan os.Signal, 1)
	signal.Notify(hangUps, syscall.SIGHUP)
	defer signal.Stop(hangUps)
	url := r.serve("")
	first := r.load(url, "--duration", "10m", "-c", "1")
	r.untilLoaded("out")
	_, stderr := r.load(url, "-n", "1").ends(2)
	r.match(stderr, `another command is writing to out`)
	first.signal(syscall.SIGHUP).ends(0)
	r.match(r.read("out/summary.json"), `"interrupted": true`)
}

func TestARunFollowsOneThatWasKilled(t *testing.T) {
	r := newRig(t)
	url := r.serve("")
	first := r.load(url, "--duration", "10m", "-c", "1")
	r.untilLoaded("out")
	first.signal(syscall.SIGKILL).ends(-1)
	r.load(url, "-n", "1").ends(0)
	r.start("stepload", "report", "out/earlier").ends(0)
}

func TestServeKeepsTheLogOfAnEarlierStart(t *testing.T) {
	r := newRig(t)
	first := r.start("stepload", "serve", "-m", "llama-3.1-8b", "-d", "h200", "--port", "0", "--step-log", "a[1].jsonl")
	r.until("it has a log", func() bool { return strings.Contains(r.read("a[1].jsonl"), "h200") })
	first.signal(syscall.SIGKILL).ends(-1)
	r.serve("--step-log 'a[1].jsonl'")
	kept, _ := fs.Glob(os.DirFS(r.dir), "earlier/*/*")
	r.match(r.read(lo.FirstOrEmpty(kept))+r.read("a[1].jsonl"), `(?s)h200.*h100-sxm`)
}

func TestASubscriptionFollowsOneThatWasKilledWhileWaiting(t *testing.T) {
	r := newRig(t)
	first := r.start("sh", "-c", "exec stepload subscribe ipc://fpm.0 2>said")
	r.until("it waits", func() bool { return strings.Contains(r.read("said"), "Waiting") })
	_, stderr := r.start("stepload", "subscribe", "ipc://fpm.0", "--duration", "1ms").ends(2)
	r.match(stderr, `steps.jsonl exists`)
	first.signal(syscall.SIGKILL).ends(-1)
	_, stderr = r.start("stepload", "subscribe", "ipc://fpm.0", "--duration", "1ms").ends(2)
	r.match(stderr, `no step came; ipc://fpm.0: dial`)
}
