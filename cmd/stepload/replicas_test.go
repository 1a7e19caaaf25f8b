package main

import (
	"context"
	"fmt"
	"io"
	"net/http"
	"net/http/httptest"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/samber/lo"
)

// twoReplicas returns the flags for two stand-ins, of which the second answers as told.
func twoReplicas(t *testing.T, second func(http.ResponseWriter, *openAIRequest) bool) string {
	unhealthy := http.NewServeMux() // so that once it is down, it stays so
	unhealthy.Handle("/", &openAIServer{Intercept: second})
	unhealthy.HandleFunc("/health", func(w http.ResponseWriter, _ *http.Request) { w.WriteHeader(http.StatusServiceUnavailable) })
	a, b := httptest.NewServer(&openAIServer{}), httptest.NewServer(unhealthy)
	t.Cleanup(a.Close)
	t.Cleanup(b.Close)
	return "--output-tokens 2 --url " + a.URL + " --url " + b.URL
}

func TestRoutes(t *testing.T) {
	urls := twoReplicas(t, nil)
	runLine(t, urls+" -c 1 -n 9 --turns 3").expectColumn(t, "by_replica", "completed", "5 4")
	runLine(t, urls+" -c 1 -n 9 --turns 3 --route sticky").expectColumn(t, "by_replica", "completed", "6 3")
	runLine(t, urls+" -c 1 -n 9 --turns 3 --route prefix").expectColumn(t, "by_replica", "completed", "6 3")
	if got := runLine(t, urls+" -n 2 --route sticky"); got.status != 2 || !strings.Contains(got.stderr, "have neither") {
		t.Errorf("sticky had nothing to go by, and gave %+v", got)
	}
}

// One user sends four requests and another two, which in turn would be three and three.
func TestRoutesOnATraceAndOnTexts(t *testing.T) {
	urls, dir := twoReplicas(t, nil)+" -c 1 ", t.TempDir()
	var trace, chats, texts string
	for i, user := range "abaaba" {
		trace += fmt.Sprintf(`{"timestamp":%d,"session_id":"%c","input_length":1100,"output_length":2,"hash_ids":[%d,%[3]d0,%[1]d]}`+"\n", i, user, user)
		chats += fmt.Sprintf(`{"timestamp":%d,"chat_id":%d,"parent_chat_id":%d,"input_length":9,"output_length":2}`+"\n", 0, i, strings.LastIndex("abaaba"[:i], string(user)))
		texts += strings.Repeat(string(user)+" ", 600) + fmt.Sprintln(i)
	}
	const call = `{"t":0,"in":9,"out":2}`
	nested := `{"requests":[` + strings.Repeat(call+",", 3) + call + "]}\n" + `{"requests":[` + call + "," + call + "]}\n"
	for flag, content := range map[string]string{
		"--route sticky --trace": trace, "--route=sticky --trace": chats, "--route sticky -n 6 --trace": nested,
		"--route prefix --trace": trace, "--route prefix -n 6 --prompts": texts,
	} {
		path := filepath.Join(dir, "input")
		lo.Must0(os.WriteFile(path, []byte(content), 0o600))
		runLine(t, urls+flag+" "+path).expectColumn(t, "by_replica", "completed", "4 2")
	}
}

func TestLeastLoadedAvoidsAReplicaThatIsBusy(t *testing.T) {
	var served atomic.Int32
	busy, rest := make(chan struct{}), make(chan struct{})
	isBusy := sync.OnceFunc(func() { close(busy) })
	fast := httptest.NewServer(&openAIServer{Intercept: func(http.ResponseWriter, *openAIRequest) bool {
		<-busy
		return false
	}, Done: func(*openAIRequest) {
		if served.Add(1) == 5 {
			close(rest)
		}
	}})
	defer fast.Close()
	slow := httptest.NewServer(&openAIServer{Intercept: func(http.ResponseWriter, *openAIRequest) bool {
		isBusy()
		<-rest
		return false
	}})
	defer slow.Close()
	runLine(t, "-c 2 -n 6 --route least-loaded --timeout 30s --url "+fast.URL+" --url "+slow.URL).expectColumn(t, "by_replica", "completed", "5 1")
}

func TestTheRunGoesOnWithoutAReplicaThatDies(t *testing.T) {
	var seen atomic.Int32
	result := runLine(t, "-c 1 -n 20 "+twoReplicas(t, func(w http.ResponseWriter, _ *openAIRequest) bool {
		if seen.Add(1) <= 2 {
			return false
		}
		w.WriteHeader(http.StatusInternalServerError)
		_, _ = io.WriteString(w, "EngineDeadError")
		return true
	}))
	result.expectColumn(t, "by_replica", "failed", "0 3")
	if kinds := result.column(t, "warnings", "kind"); !slices.Contains(strings.Fields(kinds), "replica_down") || result.status != 0 {
		t.Errorf("got %s\n%s", kinds, result.stderr)
	}

	result = runLine(t, "-c 1 -n 6 --url "+closedAddress(t)+" "+twoReplicas(t, nil))
	result.expect(t, 0, map[string]any{"completed": 5, "failed": 1, "model_id": openAIModel})
}

func TestAReplicaComesBack(t *testing.T) {
	t.Parallel()
	ctx, stop := context.WithTimeout(t.Context(), time.Minute)
	defer stop()
	var seen atomic.Int32
	a, b := httptest.NewServer(&openAIServer{FirstToken: 50 * time.Millisecond}), httptest.NewServer(&openAIServer{
		Intercept: func(w http.ResponseWriter, _ *openAIRequest) bool {
			if seen.Add(1) > 3 {
				stop()
			}
			w.WriteHeader(http.StatusBadGateway)
			return true
		}})
	defer a.Close()
	defer b.Close()
	result := invoke(ctx, strings.Fields("run --no-files -c 1 --duration 1h --output-tokens 1 --url "+a.URL+" --url "+b.URL)...)
	if !strings.Contains(result.stderr, "(HTTP 502: Bad Gateway), and came back") {
		t.Error(result.stderr)
	}
}

func TestABaselineAndACandidateTakeTurns(t *testing.T) {
	var mu sync.Mutex
	var order string
	standIn := func(name string) string {
		server := httptest.NewServer(&openAIServer{Intercept: func(http.ResponseWriter, *openAIRequest) bool {
			mu.Lock()
			defer mu.Unlock()
			order += name
			return false
		}})
		t.Cleanup(server.Close)
		return server.URL
	}
	result := runLine(t, "-n 1 --repeat 3 --baseline "+standIn("A")+" --url "+standIn("B"))
	result.expectColumn(t, "sides", "runs", "[0 1 2] [3 4 5]")
	if order != "ABBAAB" {
		t.Errorf("the order was %s", order)
	}
}
