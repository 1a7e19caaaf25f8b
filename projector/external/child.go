package external

import (
	"bufio"
	"bytes"
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"os"
	"os/exec"
	"time"

	"github.com/tidwall/gjson"

	"stepcheck/model/document"
)

// exitGrace is how long a worker has to exit by itself once its input has ended.
const exitGrace = 2 * time.Second

// A child is one process of a [Worker]. It serves one call at a time.
type child struct {
	cmd     *exec.Cmd
	stdin   io.WriteCloser
	stdout  *os.File
	replies *bufio.Scanner
	// stderr is a file, not a pipe, so that all that was written before a reply is there after it.
	stderr *os.File

	exited chan struct{} // closed once cmd.ProcessState is set

	lastID int
	broken bool // it may be out of step with its requests, and is asked no more
	reuse  reuseCheck
}

func startChild(args []string, dir string) (_ *child, err error) {
	c := &child{cmd: Process(context.Background(), args), exited: make(chan struct{})} // it outlives the call that starts it
	c.stderr, err = os.CreateTemp("", "stepcheck-worker-")
	if err != nil {
		return nil, startError(err)
	}
	_ = os.Remove(c.stderr.Name())       // Windows refuses while it is open, so release tries again
	stdout, theirs, pipeErr := os.Pipe() // Wait would close a StdoutPipe before its last reply had been read
	defer theirs.Close()
	c.stdout, c.cmd.Dir, c.cmd.Stdout, c.cmd.Stderr = stdout, dir, theirs, c.stderr
	c.stdin, err = c.cmd.StdinPipe()
	err = cmp.Or(pipeErr, err)
	if err == nil {
		err = c.cmd.Start()
	}
	if err != nil {
		c.release()
		return nil, startError(err)
	}
	c.replies = bufio.NewScanner(c.stdout)
	c.replies.Buffer(nil, maxOutput)
	go func() {
		_ = c.cmd.Wait()
		_ = Kill(c.cmd) // what it left running could hold its output open
		close(c.exited)
	}()
	return c, nil
}

// A request has a batch for a worker that answers JSON lines, or a script's arguments for worker.py.
type request struct {
	Protocol int               `json:"protocol"`
	ID       int               `json:"id"`
	Context  []int             `json:"context,omitzero"`
	Tokens   []int             `json:"tokens,omitzero"`
	Decoding []bool            `json:"decoding,omitzero"`
	Settings map[string]string `json:"settings,omitzero"`
	Args     []string          `json:"args,omitzero"`
	Fresh    bool              `json:"fresh,omitzero"`
}

// exchange sends a request with the next id, and decodes its reply. After an error the child is broken.
func (c *child) exchange(ctx context.Context, r request, reply any) error {
	c.lastID++
	r.Protocol, r.ID = 1, c.lastID
	spare := context.AfterFunc(ctx, c.kill)
	err := json.NewEncoder(c.stdin).Encode(r)
	if err != nil {
		err = c.endedEarly()
	} else {
		err = c.receive(reply)
	}
	if !spare() {
		err = context.Cause(ctx)
	}
	c.broken = err != nil
	return err
}

// receive decodes the next line that is a JSON object. Other lines are ignored.
func (c *child) receive(reply any) error {
	var ignored tail
	for c.replies.Scan() {
		line := bytes.TrimSpace(c.replies.Bytes())
		if bytes.HasPrefix(line, []byte("{")) {
			return withOutput(c.decode(document.ValidJSON(line), reply), "stdout", string(line))
		}
		fmt.Fprintf(&ignored, "%s\n", line)
	}
	if errors.Is(c.replies.Err(), bufio.ErrTooLong) {
		return errTooMuchOutput
	}
	return withOutput(c.endedEarly(), "stdout", string(ignored.text))
}

func (c *child) decode(line []byte, reply any) error {
	err := json.Unmarshal(line, reply)
	if err != nil {
		return fmt.Errorf("the worker's reply cannot be read: %w", err)
	} else if gjson.GetBytes(line, "id").Num != float64(c.lastID) {
		return fmt.Errorf(`the worker's reply lacks the "id" of its request, %d`, c.lastID)
	}
	return nil
}

// endedEarly is the error for a worker that has closed its input or output.
func (c *child) endedEarly() error {
	c.awaitExit()
	return fmt.Errorf("the worker ended without a reply (%v)", c.cmd.ProcessState)
}

// takeStderr returns the end of what the process has written since the last time, and empties the file so that it does not grow.
func (c *child) takeStderr() string {
	size, _ := c.stderr.Seek(0, io.SeekCurrent) // the process shares the offset
	if size == 0 {
		return ""
	}
	end := make([]byte, min(size, quotedBytes))
	n, _ := c.stderr.ReadAt(end, size-int64(len(end)))
	_ = c.stderr.Truncate(0) // at worst the next error quotes too much
	_, _ = c.stderr.Seek(0, io.SeekStart)
	return string(bytes.TrimLeft(end[:n], "\x00"))
}

// kill ends the process, and any exchange that waits for it.
func (c *child) kill() {
	select {
	case <-c.exited:
	default:
		_ = Kill(c.cmd)
	}
	_ = c.stdout.Close()
}

func (c *child) awaitExit() {
	select {
	case <-c.exited:
	case <-time.After(exitGrace):
		c.kill()
		<-c.exited
	}
}

// stop ends the process: by the end of its input if that is enough, unless it is broken.
func (c *child) stop() {
	_ = c.stdin.Close()
	if c.broken {
		c.kill()
	}
	c.awaitExit()
	c.release()
}

func (c *child) release() {
	_ = c.stdout.Close()
	_ = c.stderr.Close()
	_ = os.Remove(c.stderr.Name())
}
