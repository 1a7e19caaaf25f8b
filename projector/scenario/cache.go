package scenario

import (
	"cmp"
	"math"

	"github.com/samber/lo"

	"stepcheck/model"
)

// sizeCache fits vLLM's pool of blocks, which has so many if that is not 0, to the engine's limits.
// There a block is one of all the layers that keep every token.
func (s *Server) sizeCache(blocks int) error {
	const long = 1 << 10 // blocks; a model with no such layer gets a block this much smaller
	l, cache := &s.Limits, s.Deployment.KVCache(s.Spec.BlockSize)
	s.KVBlocks = cmp.Or(blocks, cache.Blocks)
	lasting := float64(max(1, cache.Lasting(long*cache.BlockSize))) / long
	inBlocks := func(pooled float64) int { return int(math.Ceil(pooled / lasting)) }
	state := cache.Held(0, 0)
	l.BlockSize, l.Blocks, l.StateBlocks = cache.BlockSize, int(float64(s.KVBlocks)/lasting), inBlocks(float64(state))
	l.WindowRatio = inBlocks(float64(cache.Held(0, cache.BlockSize) - cache.Lasting(cache.BlockSize) - state))
	l.WindowBlocks = inBlocks(windowBlocks(cache) - float64(state))
	if l.Blocks <= l.StateBlocks {
		return &NoRoomError{*s.Deployment}
	}
	s.KVTokens = l.Blocks * l.BlockSize
	if l.WindowBlocks+l.StateBlocks > 0 && l.MaxLength > 0 {
		inFlight := l.TokenBudget * max(l.Stages, lo.Ternary(l.Async, 2, 1))
		s.KVTokens = int(float64(s.KVBlocks) / float64(cache.Peak(l.MaxLength, inFlight)) * float64(l.MaxLength))
	}
	return nil
}

// windowBlocks is the mean of what a long request holds beside its lasting blocks, which goes
// up and down as its windows move.
func windowBlocks(cache model.KVCache) float64 {
	const samples, start, stride = 64, 1 << 22, 1021
	sum := 0
	for i := range samples {
		context := start + i*stride
		sum += cache.Held(context, 1) - cache.Lasting(context+1)
	}
	return float64(sum) / samples
}
