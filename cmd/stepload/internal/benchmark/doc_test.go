// Package benchmark measures the stepload program beside its peers, on Linux with at least
// two cores. The server is a stand-in in the benchmark's own process, pinned to one core;
// each client is a process pinned to another.
//
//	go test ./cmd/stepload/internal/benchmark -bench . -benchtime 1x -timeout 30m
//
// The peers are the programs that $GUIDELLM, $VLLM and $VLLM_RS name, or else guidellm, vllm
// and vllm-rs on PATH. They need a tokenizer: $BENCH_TOKENIZER, a name or a folder.
package benchmark
