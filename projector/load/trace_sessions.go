package load

import (
	"cmp"
	"fmt"
	"time"

	"stepcheck/model"
	"stepcheck/model/document"
	"stepcheck/parse/table"
)

// readTurn takes a row that continues the session of an earlier one.
func (r *traceReader) readTurn(e table.Entry, first int, next row) error {
	delay, err := delayOf(e, r.at[delayRole], cmp.Or(r.units[delayRole], "ms"))
	if err != nil {
		return err
	}
	column := r.at[hashesRole]
	if e.Has(column) {
		r.warnf("%s is not used on a later turn, whose prefix is its history", e.Keys[column])
	}
	return r.addTurn(&r.rows[first], Turn{Tokens: int(next.prompt), OutputTokens: int(next.output), Delay: delay})
}

func delayOf(e table.Entry, column int, unit string) (none model.Optional[time.Duration], err error) {
	if !e.Has(column) {
		return none, nil
	}
	delay, err := e.Float(column)
	delay /= document.PerSecond(unit)
	if err != nil || delay < 0 || delay > longestRun.Seconds() {
		return none, cmp.Or(err, fmt.Errorf("%s: %g s is not from 0 to %s", e.Keys[column], delay, longestRunText))
	}
	return model.Some(seconds(delay)), nil
}

// readCalls takes one of LLMServingSim's sessions. Each of its calls states its whole prompt,
// and how long a tool runs before the next.
func (r *traceReader) readCalls(session table.Entry, calls []table.Entry) error {
	first := len(r.rows)
	err := r.readEntry(session.With(calls[0]))
	if err != nil || len(r.rows) == first {
		return err
	}
	history := int(r.rows[first].prompt + r.rows[first].output)
	for i, call := range calls[1:] {
		turn, err := r.callAfter(calls[i], session.With(call))
		if err != nil {
			return err
		}
		if turn.Tokens <= history {
			r.warnf("where a call's prompt is no longer than its history, it is sent as the history and one token")
		}
		turn.Tokens = max(turn.Tokens-history, 1)
		history += turn.Tokens + turn.OutputTokens
		err = r.addTurn(&r.rows[first], turn)
		if err != nil {
			return err
		}
	}
	return nil
}

func (r *traceReader) callAfter(before, call table.Entry) (Turn, error) {
	err := r.findColumns(call)
	if err != nil {
		return Turn{}, err
	}
	next, lengthErr := r.lengths(call)
	tool, twice := before.Find("tool_duration_ns")
	delay, err := delayOf(before, tool, "ns")
	return Turn{Tokens: int(next.prompt), OutputTokens: int(next.output), Delay: delay}, cmp.Or(lengthErr, twice, err)
}
