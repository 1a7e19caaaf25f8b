package external_test

import (
	"context"
	"errors"
	"os"
	"path/filepath"
	"reflect"
	"sync"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"stepcheck/model"
	"stepcheck/projector/external"
)

// counting answers with the batch's tokens, and fails on crashOn.
type counting struct {
	calls atomic.Int64
	delay time.Duration
}

func (c *counting) Project(_ context.Context, b model.Batch) (model.Estimate, error) {
	c.calls.Add(1)
	time.Sleep(c.delay)
	if b[0].Tokens == crashOn {
		return model.Estimate{}, errors.New("crashed")
	}
	return model.Estimate{Seconds: float64(b.Totals().Tokens())}, nil
}

func (c *counting) want(t *testing.T, calls int64) {
	t.Helper()
	if got := c.calls.Swap(0); got != calls {
		t.Errorf("the model was asked %d times, want %d", got, calls)
	}
}

func cache(t *testing.T, p *counting, dir, identity string) *external.Cache {
	t.Helper()
	c, err := external.NewCache(p, dir, identity)
	if err != nil {
		t.Fatal(err)
	}
	return c
}

func TestOverlappingCallsAskOnce(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		p := &counting{delay: time.Second}
		c := cache(t, p, "", "")
		var calls sync.WaitGroup
		for range 8 {
			calls.Go(func() { wantSeconds(t, c, mixed(), 65) })
		}
		calls.Wait()
		wantSeconds(t, c, mixed(), 65)
		p.want(t, 1)
	})
}

func TestCacheTellsBatchesApartAndForgets(t *testing.T) {
	p := &counting{}
	c := cache(t, p, "", "")
	wantSeconds(t, c, model.Batch{{Context: 9, Tokens: 3}}, 3)
	wantSeconds(t, c, model.Batch{{Context: 9, Tokens: 3, Decoding: true}}, 3)
	wantFailure(t, c, prefill(crashOn), "crashed")
	wantFailure(t, c, prefill(crashOn), "crashed")
	p.want(t, 4)

	for tokens := 1000; tokens < 21000; tokens++ {
		wantSeconds(t, c, prefill(tokens), float64(tokens))
		wantSeconds(t, c, mixed(), 65) // in constant use, so never forgotten
	}
	p.want(t, 20001)
	wantSeconds(t, c, prefill(1000), 1000)
	p.want(t, 1)
}

func TestFolderCarriesAnswersUnderOneIdentity(t *testing.T) {
	p, dir := &counting{}, filepath.Join(t.TempDir(), "new")
	wantSeconds(t, cache(t, p, dir, "v1"), mixed(), 65)
	wantSeconds(t, cache(t, p, dir, "v1"), mixed(), 65)
	p.want(t, 1)
	files, _ := filepath.Glob(filepath.Join(dir, "*", "*.json"))
	wantSeconds(t, cache(t, p, dir, "v2"), mixed(), 65)
	p.want(t, 1)

	for _, damaged := range []string{"", `{"schema":"stepcheck.answer/1","seconds":6`, `{"schema":"stepcheck.answer/2","seconds":6}`} {
		if err := os.WriteFile(files[0], []byte(damaged), 0o666); err != nil {
			t.Fatal(err)
		}
		wantSeconds(t, cache(t, p, dir, "v1"), mixed(), 65)
		p.want(t, 1)
	}
}

func TestAnAnswerThatCannotBeStoredIsStillGiven(t *testing.T) {
	dir := filepath.Join(t.TempDir(), "cache")
	c := cache(t, &counting{}, dir, "v1")
	if err := errors.Join(os.Remove(dir), os.WriteFile(dir, nil, 0o666)); err != nil {
		t.Fatal(err)
	}
	wantSeconds(t, c, mixed(), 65)
	wantError(t, c.Err(), "cannot store")
}

func TestAnswerVersion1OpensWhole(t *testing.T) {
	p, dir := &counting{}, t.TempDir()
	wantSeconds(t, cache(t, p, dir, "v1"), mixed(), 65)
	files, _ := filepath.Glob(filepath.Join(dir, "*", "*.json"))
	sample, err := os.ReadFile("../../testdata/compat/answer-v1.json")
	if err := errors.Join(err, os.WriteFile(files[0], sample, 0o666)); err != nil {
		t.Fatal(err)
	}
	want := model.Estimate{
		Seconds: 15, Breakdown: model.Breakdown{Linear: 1, Attention: 2, Head: 3, Communication: 4, Overhead: 5},
		FLOPs: 6, Bytes: 7, Bound: model.BoundMemory, Extrapolated: true,
	}
	if got, err := cache(t, p, dir, "v1").Project(t.Context(), mixed()); err != nil || !reflect.DeepEqual(got, want) {
		t.Errorf("got %+v, error %v", got, err)
	}
}
