package command

import (
	"fmt"
	"strconv"

	"github.com/samber/lo"

	"stepcheck/model"
	"stepcheck/projector/scenario"
)

// Forward returns the "vllm bench forward" command whose results calibrate a server of the built-in model.
func Forward(s model.Spec, server scenario.Server) Line {
	c := Line{"vllm"}
	devices := server.Deployment.Devices()
	if devices > 1 {
		c = Line{"torchrun", "--nproc-per-node", strconv.Itoa(devices), "-m", "vllm.entrypoints.cli.main"}
	}
	c = append(c, "bench", "forward")
	c.Add("model", Checkpoint(s.Model))
	c = append(c, engineFlags(s, server)...)
	c.Add("output-json", "forward.json")
	for i, batch := range forwardCases(server) {
		c.Add("case", fmt.Sprintf("case%d=%s", i+1, batch))
	}
	return c
}

const (
	shortContext = 256
	longContext  = 32768
	// vLLM draws each context from up to 1.5 times its value, and the real cache may be a little smaller.
	contextRoom = 2
)

// forwardCases returns batches that each put most of their time into one operator, so that a fit
// can tell the operators apart, and then some that mix them. All are within the server's limits.
func forwardCases(server scenario.Server) (cases []string) {
	l := server.Limits
	longest := min(longContext, l.Longest()/contextRoom)
	cached := l.Blocks * l.BlockSize / contextRoom
	decodes := func(requests, context int) string {
		context = min(context, longest, cached/requests)
		if l.Drafts > 0 {
			return fmt.Sprintf("%d*%d@%d:%d", requests, l.Drafts+1, context, l.Drafts)
		}
		return fmt.Sprintf("%d*1@%d", requests, context)
	}
	most := min(l.MaxRequests, l.TokenBudget/(l.Drafts+1), cached/(shortContext+l.StateBlocks*l.BlockSize))
	for requests := 1; requests <= most; requests *= 4 {
		cases = append(cases, decodes(requests, shortContext), decodes(requests, longContext)) // weights, and KV reads
	}
	prompt := min(l.TokenBudget, longest/2)
	for tokens := prompt; tokens >= 64; tokens /= 4 {
		chunk := fmt.Sprintf("%d@%dc", tokens, longest)
		cases = append(cases, strconv.Itoa(tokens), chunk) // GEMMs, and prefill attention
		running := min(most/4, 32)
		if running > 0 && tokens+running*(l.Drafts+1) <= l.TokenBudget {
			cases = append(cases, fmt.Sprintf("%d,%s", tokens, decodes(running, longContext/8)))
		}
	}
	return lo.Uniq(cases)
}
