package external_test

import (
	"context"
	"errors"
	"reflect"
	"strings"
	"testing"
	"time"

	"stepcheck/model"
	"stepcheck/projector/external"
)

func worker(t *testing.T, args []string, options external.Options) *external.Worker {
	t.Helper()
	w, err := external.NewWorker(args, options)
	if err != nil {
		t.Fatal(err)
	}
	t.Cleanup(func() { _ = w.Close() })
	return w
}

func replying(t *testing.T, reply string) *external.Worker {
	t.Helper()
	return worker(t, self("serve"), external.Options{Settings: map[string]string{"reply": reply, "device": ""}})
}

func TestWorkerRequest(t *testing.T) {
	w := replying(t, `{"id":ID,"error":"no"}`)
	wantFailure(t, w, prefill(5), "the model failed: no")
	_, err := w.Project(t.Context(), mixed())
	wantError(t, err, `got {"protocol":1,"id":2,"context":[512,0],"tokens":[1,64],"decoding":[true,false],`+
		`"settings":{"reply":"{\"id\":ID,\"error\":\"no\"}"}}`)
	if strings.Count(err.Error(), "got ") != 1 {
		t.Errorf("the error quotes an earlier call's stderr: %v", err)
	}
}

func TestWorkerReply(t *testing.T) {
	got, err := replying(t, "loading\n"+`{"id":ID,"seconds":3,"breakdown":{"linear":2,"head":1},`+
		`"flops":4,"bytes":5,"bound":"memory","extrapolated":true,"note":"ignored"}`).Project(t.Context(), mixed())
	want := model.Estimate{Seconds: 3, Breakdown: model.Breakdown{Linear: 2, Head: 1}, FLOPs: 4, Bytes: 5, Bound: model.BoundMemory, Extrapolated: true}
	if err != nil || !reflect.DeepEqual(got, want) {
		t.Errorf("got %+v, error %v", got, err)
	}
	for reply, failure := range map[string]string{
		`{"id":ID}`:                         `neither a number`,
		`{"id":ID,"seconds":0}`:             "finite and positive",
		`{"id":ID,"seconds":NaN}`:           `a number in "seconds"`,
		`{"id":ID,"seconds":"1"}`:           "cannot be read",
		`{"seconds":1}`:                     `lacks the "id"`,
		`{"id":ID,"seconds":1,"flops":-1}`:  "negative",
		`{"id":ID,"seconds":1,"bound":"x"}`: "unknown bound",
	} {
		wantFailure(t, replying(t, reply), mixed(), failure)
	}
}

func TestASecondReplyIsNotTakenForTheNextBatch(t *testing.T) {
	w := replying(t, `{"id":ID,"seconds":1}`+"\n"+`{"id":ID,"seconds":2}`)
	wantSeconds(t, w, mixed(), 1)
	wantFailure(t, w, mixed(), `lacks the "id"`)
}

func TestWorkerIsKeptUntilItDiesOrHangs(t *testing.T) {
	w := replying(t, `{"id":ID,"seconds":ID}`) // the answer counts the process's calls
	wantSeconds(t, w, mixed(), 1)
	wantSeconds(t, w, mixed(), 2)
	wantFailure(t, w, prefill(crashOn), "exit status 7", "stderr: got ")
	wantSeconds(t, w, mixed(), 1)

	ctx, cancel := context.WithTimeout(t.Context(), 50*time.Millisecond)
	defer cancel()
	if _, err := w.Project(ctx, prefill(hangOn)); !errors.Is(err, context.DeadlineExceeded) {
		t.Errorf("error %v", err)
	}
	wantSeconds(t, w, mixed(), 1)
}

func TestWorkerThatNeverReadsTimesOut(t *testing.T) {
	overPipe := make(model.Batch, 100_000)
	wantFailure(t, worker(t, self("hang"), external.Options{Timeout: 50 * time.Millisecond}), overPipe, "timed out")
}

func TestOnlyPythonCanBeKeptRunning(t *testing.T) {
	for _, args := range [][]string{self("{tokens}"), {"python3", "-c", "print(1)", "{tokens}"}, {"python3", "{tokens}"}} {
		_, err := external.NewWorker(args, external.Options{})
		wantError(t, err, "must be a Python script")
	}
}
