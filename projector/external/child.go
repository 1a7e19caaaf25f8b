package external

import (
	"bufio"
	"bytes"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"os"
	"os/exec"
	"time"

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

func startChild(args []string, dir string) (*child, error) {
	stderr, err := os.CreateTemp("", "stepcheck-worker-")
	if err != nil {
		return nil, startError(err)
	}
	_ = os.Remove(stderr.Name()) // Windows refuses while it is open, so stop tries again
	// A child outlives the call that starts it.
	c := &child{cmd: Process(context.Background(), args), stderr: stderr, exited: make(chan struct{})}
	c.cmd.Dir, c.cmd.Stderr = dir, stderr
	err = c.start()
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

func (c *child) start() error {
	// Wait would close a StdoutPipe before its last reply had been read.
	stdout, theirs, err := os.Pipe()
	if err != nil {
		return err
	}
	defer theirs.Close()
	c.stdout, c.cmd.Stdout = stdout, theirs
	c.stdin, err = c.cmd.StdinPipe()
	if err != nil {
		return err
	}
	return c.cmd.Start()
}

// A header is the part that every request has.
type header struct {
	Protocol int `json:"protocol"`
	ID       int `json:"id"`
}

const protocolVersion = 1

// next returns the header of the next request.
func (c *child) next() header {
	c.lastID++
	return header{Protocol: protocolVersion, ID: c.lastID}
}

// exchange sends a request and decodes its reply. After an error the child is broken.
func (c *child) exchange(ctx context.Context, request, reply any) error {
	c.clearStderr()
	spare := context.AfterFunc(ctx, c.kill)
	err := json.NewEncoder(c.stdin).Encode(request)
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
			return c.decode(document.ValidJSON(line), reply)
		}
		fmt.Fprintf(&ignored, "%s\n", line)
	}
	if errors.Is(c.replies.Err(), bufio.ErrTooLong) {
		return errTooMuchOutput
	}
	return withOutput(c.endedEarly(), "stdout", string(ignored))
}

func (c *child) decode(line []byte, reply any) error {
	var got header
	err := json.Unmarshal(line, &got)
	if err == nil {
		err = json.Unmarshal(line, reply)
	}
	switch {
	case err != nil:
		return withOutput(fmt.Errorf("the worker's reply cannot be read: %w", err), "stdout", string(line))
	case got.ID != c.lastID:
		return withOutput(fmt.Errorf(`the worker's reply lacks the "id" of its request, %d`, c.lastID), "stdout", string(line))
	}
	return nil
}

// endedEarly is the error for a worker that has closed its input or output.
func (c *child) endedEarly() error {
	c.awaitExit()
	return fmt.Errorf("the worker ended without a reply (%v)", c.cmd.ProcessState)
}

// clearStderr empties the file, so that it holds one call's output and does not grow.
func (c *child) clearStderr() {
	// The process shares the file's offset. At worst an error quotes too much.
	size, _ := c.stderr.Seek(0, io.SeekCurrent)
	if size > 0 {
		_ = c.stderr.Truncate(0)
		_, _ = c.stderr.Seek(0, io.SeekStart)
	}
}

// stderrEnd returns the end of what the process has written during the call.
func (c *child) stderrEnd() string {
	size, _ := c.stderr.Seek(0, io.SeekCurrent)
	end := make([]byte, min(size, quotedBytes))
	n, _ := c.stderr.ReadAt(end, size-int64(len(end)))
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
