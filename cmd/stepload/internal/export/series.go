package export

import (
	"iter"
	"time"

	"stepcheck/model"
	"stepcheck/parse"
	"stepcheck/projector/load/record"
)

// A series is one quantity, under its name for each collector. The first part of the
// names in Application Insights is that of reporter.py, where it has the series.
type series struct{ prometheus, insights, help string }

var (
	power       = series{"gpu_power_watts", "power", "Power draw."}
	temperature = series{"gpu_temperature_celsius", "temp", "Temperature of the GPU."}
	memoryTemp  = series{"gpu_memory_temperature_celsius", "memp", "Temperature of the GPU's memory."}
	clock       = series{"gpu_sm_clock_mhz", "sm_clock", "Clock of the multiprocessors."}
	memoryClock = series{"gpu_memory_clock_mhz", "memory_clock", "Clock of the memory."}
	utilization = series{"gpu_utilization_percent", "gpu_util", "Share of the time that a kernel ran."}
	memoryUtil  = series{"gpu_memory_utilization_percent", "memory_util", "Share of the time that memory was in use."}
	throttled   = series{"gpu_throttled", "throttled", "1 while heat or power holds the GPU back."}

	firstToken = series{"time_to_first_token_seconds", "latency", "Time from sending a request to its first token."}
	tokenTime  = series{"time_per_output_token_seconds", "latency1", "A request's mean time between tokens."}
	wholeTime  = series{"request_duration_seconds", "e2e_latency", "Time from sending a request to its end."}

	requests     = series{"requests_total", "requests", "Requests that have ended, by outcome."}
	promptTokens = series{"prompt_tokens_total", "prompt_tokens", "Prompt tokens of successful requests."}
	outputTokens = series{"output_tokens_total", "output_tokens", "Output tokens of successful requests."}
)

// known yields the values that are not missing.
func known[T any](values map[series]model.Optional[T]) iter.Seq2[series, T] {
	return func(yield func(series, T) bool) {
		for s, v := range values {
			if v.Known && !yield(s, v.Value) {
				return
			}
		}
	}
}

func readings(s parse.Sample) iter.Seq2[series, float64] {
	return known(map[series]model.Optional[float64]{
		power: s.Power, temperature: s.Temperature, memoryTemp: s.MemoryTemp, clock: s.Clock,
		memoryClock: s.MemoryClock, utilization: s.Utilization, memoryUtil: s.MemoryUtil,
		throttled: {Value: float64(min(s.Throttle.Value.Forced(), 1)), Known: s.Throttle.Known},
	})
}

func latencies(r *record.Record) iter.Seq2[series, time.Duration] {
	return known(map[series]model.Optional[time.Duration]{
		firstToken: r.TTFT(), tokenTime: r.TPOT(), wholeTime: model.Some(r.End - r.Sent),
	})
}

func tokens(r *record.Record) iter.Seq2[series, int] {
	return known(map[series]model.Optional[int]{promptTokens: r.PromptTokens, outputTokens: r.OutputTokens})
}

// outcome is "success", or the cause of a failure.
func outcome(r *record.Record) string {
	if r.Cause == "" {
		return "success"
	}
	return string(r.Cause)
}
