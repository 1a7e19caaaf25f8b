package drive

import (
	"cmp"
	"context"
	"slices"

	"stepcheck/cmd/stepload/internal/backend"
	"stepcheck/projector/load/record"
)

// follow prepares the turn after j, which has been sent, with j's prompt and reply as its
// history. It returns nil if j was the last turn, or failed.
func (c *Client) follow(j *job) (*job, error) {
	if j.record.Cause != "" || j.request.TurnsLeft() == 0 {
		return nil, nil
	}
	c.count(j)
	r, _ := j.request.Follow(j.record.OutputTokens.Or(j.record.AskedOutput))
	text, separator := r.Adds.Text, "\n\n"
	var err error
	if text == "" {
		separator = " "
		text, err = c.text.write(r.AddedParts(max(r.Adds.Tokens-c.server.TurnOverhead, 1) + c.text.added))
	}
	call := backend.Call{CacheSalt: j.prompt.CacheSalt}
	if c.config.Kind.Can.Has(backend.Chat) {
		call.Messages = append(slices.Clip(j.prompt.Chat()), backend.Message("assistant", j.reply.Answer()), backend.Message("user", text))
	} else {
		call.Text = j.prompt.Text + j.reply.Text() + separator + text
	}
	next := &job{request: r, exact: j.exact && j.record.OutputTokens.Known}
	err = cmp.Or(err, c.prepare(next, call))
	if err != nil {
		return nil, err
	}
	next.record.Scheduled = j.record.End + r.Think
	return next, nil
}

// A User sends one request after another: the turns of a conversation, and then those of
// the workload's next one.
type User struct {
	client *Client
	next   *job // the next turn of its conversation, if it is in one
}

// NewUser returns a user for one goroutine.
func (c *Client) NewUser() *User { return &User{client: c} }

// Think waits until the user's next request is due, and is false if ctx ends first.
func (u *User) Think(ctx context.Context) bool {
	return u.next == nil || u.client.await(ctx, u.next.record.Scheduled)
}

// Do sends the user's next request at once, and returns its record. A request that fails,
// or that ctx interrupts, has a record too. The error is io.EOF after the last request.
func (u *User) Do(ctx context.Context) (_ *record.Record, err error) {
	c, j := u.client, u.next
	if j == nil {
		j, err = c.next(c.workload)
		if err != nil {
			return nil, err
		}
		j.record.Scheduled = c.now()
	}
	j.record.Scheduled = min(j.record.Scheduled, c.now())
	c.send(ctx, j)
	c.count(j)
	cause := j.record.Cause
	if cause != "" && cause != record.Interrupted {
		c.abandoned.Add(int64(j.request.TurnsLeft()))
	}
	u.next, err = c.follow(j)
	return j.record, err
}
