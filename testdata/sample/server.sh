#!/bin/sh
# Makes server.log.gz, the default log of the README's tour. Run it in this folder.
# A simulated server with too few seats meets a rising load, and its steps are summed as vLLM sums them.
set -eu
work=$(mktemp -d)
trap 'rm -r "$work"' EXIT
go run ../../cmd/stepload simulate -m llama-3.1-8b -d h100-sxm --rate 2 --ramp-to 4.5 --duration 10m --seed 1 \
    --prompt-tokens 1000-3000 --output-tokens 200-600 --max-num-seqs 16 --out "$work" >/dev/null
awk 'function value(key) { match($0, "\"" key "\":(\\[[^]]*|[^,}]*)"); return substr($0, RSTART + length(key) + 3, RLENGTH - length(key) - 3) }
    NR == 1 { sub(/"detail":"requests",/, ""); print "# " $0; due = 10; next }
    value("start_s") + 0 >= due {
        printf "INFO 01-15 09:%02d:%02d [loggers.py:335] Engine 000: Avg prompt throughput: %.1f tokens/s, ", due / 60, due % 60, prompt / 10
        printf "Avg generation throughput: %.1f tokens/s, Running: %d reqs, Waiting: %d reqs, ", output / 10, running, queue
        printf "GPU KV cache usage: %.1f%%, Prefix cache hit rate: 0.0%%\n", 100 * usage
        prompt = output = 0; due += 10
    }
    {
        running = split(substr(value("tokens"), 2), tokens, ","); queue = value("queue"); usage = value("kv_usage")
        for (i = 1; i <= running; i++) if (tokens[i] > 1) prompt += tokens[i]; else output++
        for (n = gsub(/":\[[0-9]+,0,0,0\]/, ""); n > 0; n--) print "INFO:     127.0.0.1:5000 - \"POST /v1/completions HTTP/1.1\" 200 OK"
    }' "$work/steps.jsonl" | gzip -9n >server.log.gz
