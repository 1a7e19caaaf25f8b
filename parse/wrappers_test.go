package parse_test

import (
	"bytes"
	"compress/gzip"
	"encoding/json"
	"fmt"
	"io"
	"reflect"
	"strings"
	"testing"
	"testing/iotest"
	"unicode/utf16"

	"github.com/klauspost/compress/zstd"

	"stepcheck/parse"
)

const containerTime = "2025-08-25T10:31:19.000000000Z"

func quoted(s string) string {
	b, _ := json.Marshal(s)
	return string(b)
}

func lineWrappers() map[string]func(line string) string {
	docker := func(text string) string {
		return fmt.Sprintf(`{"log":%s,"stream":"stdout","time":%q}`, quoted(text), containerTime) + "\n"
	}
	before := func(prefix string) func(string) string {
		return func(line string) string { return prefix + line + "\n" }
	}
	return map[string]func(string) string{
		"colour":        func(l string) string { return "\x1b[1;36m" + l + "\x1b[0m\n" },
		"pasted colour": func(l string) string { return "[0;36m" + l + "[0m\n" },
		"progress bar":  before("\rLoading:  40%|####  | 4/10 [00:01<00:02]\r"),
		"docker":        func(l string) string { return docker(l + "\r\n") },
		"docker, split": func(l string) string { return docker(l[:len(l)/2]) + docker(l[len(l)/2:]+"\n") },
		"cri":           before(containerTime + " stderr F "),
		"cri, split": func(l string) string {
			return containerTime + " stdout P " + l[:len(l)/2] + "\n" + containerTime + " stderr F noise\n" + containerTime + " stdout F " + l[len(l)/2:] + "\n"
		},
		"kubectl": before("[pod/vllm-0/server] " + containerTime + " "),
		"compose": before("\x1b[36mvllm-1  | \x1b[0m"),
		"ray":     before("\x1b[36m(ServeReplica:llm pid=3, ip=10.0.0.1)\x1b[0m "),
		"journal": before("Aug 25 10:31:19 host python3[12]: "),
		"slurm":   before("0: "),
		"json logging": func(l string) string {
			return `(EngineCore pid=7) {"levelname": "INFO", "message": ` + quoted(l) + "}\n"
		},
		"web page": func(l string) string { return strings.ReplaceAll(l, " ", "\u00a0") + "\n" },
		"glued":    func(l string) string { return l },
	}
}

func fileWrappers() map[string]func(string) string {
	compress := func(open func(io.Writer) io.WriteCloser) func(string) string {
		return func(log string) string {
			var b bytes.Buffer
			w := open(&b)
			_, _ = io.WriteString(w, log)
			_ = w.Close()
			return b.String()
		}
	}
	gz := compress(func(w io.Writer) io.WriteCloser { return gzip.NewWriter(w) })
	wide := func(log string) string {
		var b []byte
		for _, u := range utf16.Encode([]rune("\ufeff" + log)) {
			b = append(b, byte(u), byte(u>>8))
		}
		return string(b)
	}
	return map[string]func(string) string{
		"gzip":        gz,
		"gzip, parts": func(log string) string { return gz(log[:99]) + gz(log[99:]) },
		"zstd":        compress(func(w io.Writer) io.WriteCloser { z, _ := zstd.NewWriter(w); return z }),
		"bom":         func(log string) string { return "\ufeff" + log },
		"utf-16":      wide,
		"gzip, wide":  func(log string) string { return gz(wide(log)) },
		"crlf":        func(log string) string { return strings.ReplaceAll(log, "\n", "\r\n") },
		"blank lines": func(log string) string { return "\n\n" + strings.ReplaceAll(log, "\n", "\n\n") },
	}
}

func TestWrappers(t *testing.T) {
	eachDialect(t, func(t *testing.T, d dialect) {
		lines := d.lines(traffic(2, 12))
		want := mustRead(t, joinLines(lines), d.options)
		check := func(name string, got result) {
			if got.brief() != want.brief() || got.err != nil || got.run.Skipped != want.run.Skipped {
				t.Errorf("%s: %s\nwant %s\nerror %v, warnings %v", name, got.brief(), want.brief(), got.err, got.warnings)
			}
		}
		check("a byte at a time", readFrom(iotest.OneByteReader(strings.NewReader(joinLines(lines))), d.options))
		for name, wrap := range fileWrappers() {
			check(name, read(wrap(joinLines(lines)), d.options))
		}
		if d.isTable() {
			return
		}
		for name, wrap := range lineWrappers() {
			if name == "web page" && strings.ContainsAny(lines[0][:1], "{[") {
				continue // no longer JSON
			}
			log := ""
			for _, line := range lines {
				log += wrap(line)
			}
			check(name, read(log+"\n", d.options))
		}
	})
}

func TestDamagedCompression(t *testing.T) {
	d, steps := dialects()[0], traffic(3, 400)
	for _, name := range []string{"gzip", "zstd"} {
		packed := fileWrappers()[name](joinLines(d.lines(steps)))
		got := read(packed[:len(packed)-200], parse.Options{})
		checkSubset(t, d, name, got, steps)
		if len(got.steps) == 0 || !strings.Contains(fmt.Sprint(got.warnings), "compressed data is cut short") {
			t.Errorf("cut %s: %d steps, error %v, warnings %v", name, len(got.steps), got.err, got.warnings)
		}
		flipped := []byte(packed)
		flipped[len(flipped)/2] ^= 1
		if got := read(string(flipped), parse.Options{}); got.err == nil {
			t.Errorf("corrupt %s was read without an error", name)
		}
	}
}

// CRLF keeps the reader off its shortcuts, so this compares the two ways, down to ids and line
// numbers. The logs have damage, and take several reads.
func TestShortcutsChangeNothing(t *testing.T) {
	for _, d := range dialects() {
		steps := map[string]int{"scheduler": 4000, "xpu": 300, "jsonl": 15000}[d.name]
		for _, lines := range [][]string{d.lines(traffic(4, steps)), d.write(traffic(4, steps))}[:min(steps, 2)] {
			for i := range lines { // the clock moves on
				lines[i] = strings.Replace(lines[i], "10:31:19", fmt.Sprintf("10:%02d:%02d", i/6000, i/100%60), 1)
			}
			for i := 500; i < len(lines); i += 997 {
				lines[i] = lines[i][:len(lines[i])*(i%7)/7]
			}
			for _, before := range []string{"", "\x1b[36mvllm-1  | \x1b[0m", containerTime + " stderr F "} {
				log := before + strings.Join(lines, "\n"+before) + "\n"
				if !reflect.DeepEqual(mustRead(t, log, d.options), mustRead(t, strings.ReplaceAll(log, "\n", "\r\n"), d.options)) {
					t.Errorf("%s behind %q: the results differ", d.name, before)
				}
			}
		}
	}
}
