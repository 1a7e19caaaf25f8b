package drive

import (
	"cmp"
	"context"
	"errors"
	"slices"
	"time"

	"stepcheck/cmd/stepload/internal/backend"
	"stepcheck/model"
	"stepcheck/projector/load"
	"stepcheck/projector/load/record"
)

// A job is a request that is ready to be sent.
type job struct {
	request load.Request
	changes record.Changes // the workload's, up to this request
	size    int64          // roughly, in tokens

	prepared backend.Prepared
	prompt   backend.Call // kept only if a turn follows
	reply    *backend.Reply
	record   *record.Record
	// exact is set if the prompt is known to have the length asked for, without the server's word.
	exact bool
	err   error // of preparing the next turn
}

// next draws a request of w, or the first turn of a conversation, and prepares it.
func (c *Client) next(w *load.Workload) (*job, error) {
	c.mu.Lock()
	r, err := w.Next()
	j := &job{request: r, changes: w.Changes()}
	c.mu.Unlock()
	if err != nil {
		return nil, err
	}
	var call backend.Call
	switch {
	case r.Text != "":
		call = backend.Call{Text: r.Text, Messages: r.Messages, CacheSalt: c.salt}
		j.exact = r.PromptTokens > 0
	case c.config.Kind.Can.Has(backend.TokenIDs) && c.text.compose == nil && r.Turn == 0: // a reply comes back as text
		call.TokenIDs = load.TokenIDs(r.Parts(), c.server.Vocabulary)
		j.exact = true
	default:
		call.Text, err = c.text.write(r.FirstParts(max(r.PromptTokens-c.server.PromptOverhead, 1)))
		j.exact = c.text.compose != nil
	}
	return j, cmp.Or(err, c.prepare(j, call))
}

// prepare completes a job from its prompt.
func (c *Client) prepare(j *job, call backend.Call) (err error) {
	r := &j.request
	call.ID, call.PromptTokens, call.OutputTokens = record.ID(c.header.Run, int(c.drawn.Add(1)-1)), r.PromptTokens, r.OutputTokens
	if r.TurnsLeft() > 0 {
		j.prompt = call
	}
	j.size = int64(max(call.PromptTokens, len(call.Text)/4))
	j.reply = c.config.NewReply(&call, c.header.Start, c.text.count != nil || r.TurnsLeft() > 0)
	j.record = &record.Record{ID: call.ID, AskedPrompt: call.PromptTokens, AskedOutput: call.OutputTokens}
	r.Label(j.record)
	j.prepared, err = c.replicas.all[0].backend.Prepare(call)
	return err
}

// send performs the job, and fills in its record.
func (c *Client) send(ctx context.Context, j *job) {
	deadline := time.Now().Add(c.config.Timeout)
	ctx, cancel := context.WithDeadline(ctx, deadline)
	defer cancel()
	rec, prepared := j.record, j.prepared
	j.prepared = backend.Prepared{} // so that the body is not kept
	to := c.replicas.pick(&j.request, rec)
	defer c.replicas.release(to, rec)
	rec.Sent = c.now()
	err := to.backend.Send(ctx, prepared, j.reply)
	j.reply.Fill(rec)
	if err != nil || rec.End < rec.Sent {
		rec.End = c.now()
	}
	if err == nil {
		return
	}
	if !time.Now().Before(deadline) {
		<-ctx.Done() // a socket's own timer may be a moment ahead
	}
	// Once the client has hung up, a broken connection or a cut reply is only the consequence.
	failure, known := errors.AsType[*backend.Failure](err)
	if ctx.Err() != nil && (!known || failure.Cause == record.Cut) {
		err = ctx.Err()
	}
	rec.Cause, rec.Error = to.config.Explain(err)
}

// count supplies the counts that the server has not given. It runs after the times are
// taken and the request's place is free, since a tokenizer is slow.
func (c *Client) count(j *job) {
	rec := j.record
	if rec.Cause != "" {
		return
	}
	if !rec.PromptTokens.Known && j.exact {
		rec.PromptTokens = model.Some(rec.AskedPrompt)
	}
	if !rec.OutputTokens.Known && c.text.count != nil {
		n, err := c.text.count(j.reply.Text())
		rec.OutputTokens = model.Optional[int]{Value: n, Known: err == nil}
	}
	if c.config.Kind.Can.Has(backend.Overruns) {
		rec.OutputTokens.Value = min(rec.OutputTokens.Value, rec.AskedOutput)
	}
}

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
