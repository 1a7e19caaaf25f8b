package watch

import (
	"bufio"
	"cmp"
	"context"
	"errors"
	"fmt"
	"maps"
	"math"
	"os/exec"
	"regexp"
	"slices"
	"strconv"
	"strings"
	"sync"
	"time"

	"stepcheck/cmd/stepload/internal/backend"
	"stepcheck/model"
	"stepcheck/parse"
	"stepcheck/projector/external"
)

// A source gives samples until it fails or its context ends.
type source struct {
	name string
	run  func(ctx context.Context, emit func(parse.Sample)) error
}

// sources returns those to try in turn. Power is asked of DCGM as field 155, which every release has,
// and the throttle reasons of nvidia-smi by their old name, which new drivers still take.
func (o Options) sources() []source {
	if strings.HasPrefix(o.Source, "http://") || strings.HasPrefix(o.Source, "https://") {
		return []source{exporterSource(o.Source, o.period())}
	}
	const query = "index,power.draw,temperature.gpu,temperature.memory,clocks.sm,clocks.mem,utilization.gpu,utilization.memory,clocks_throttle_reasons.active"
	ms := strconv.FormatInt(o.period().Milliseconds(), 10)
	dcgmi := program(parseDCGMI, "dcgmi", "dmon", "-e", "155,150,140,100,101,203,204,112,156", "-d", ms)
	smi := program(parseSMI, "nvidia-smi", "--query-gpu="+query, "--format=csv,noheader,nounits", "-lms", ms)
	return map[string][]source{"auto": {dcgmi, smi}, "dcgmi": {dcgmi}, "nvidia-smi": {smi}}[o.Source]
}

// A sampler keeps one source running, and starts it again if it dies or falls silent.
type sampler struct {
	period  time.Duration
	silence time.Duration // after which a source is taken to hang
	emit    func(parse.Sample)
	warn    func(format string, args ...any)
	stop    func() // ends the source, and waits for it
}

// start returns once a source has given a sample, so that one which cannot work is an error
// before any load is sent. Emit is called from one goroutine at a time.
func (s *sampler) start(ctx context.Context, sources []source) error {
	ctx, cancel := context.WithCancel(ctx)
	var running sync.WaitGroup
	s.stop = func() {
		cancel()
		running.Wait()
	}
	var failures []error
	for _, src := range sources {
		first := make(chan error, 1)
		running.Go(func() { s.keepRunning(ctx, src, first) })
		err := <-first
		if err == nil {
			return nil
		}
		failures = append(failures, fmt.Errorf("%s: %w", src.name, err))
	}
	return fmt.Errorf("no telemetry: %w", errors.Join(failures...))
}

// keepRunning sends nil on first at the first sample, or else the error of a source that gave none.
func (s *sampler) keepRunning(ctx context.Context, src source, first chan<- error) {
	for works, warned, pause := false, false, time.Duration(0); backend.Pause(ctx, pause) || !works; {
		pause = min(2*pause, 30*time.Second)
		err := s.runOnce(ctx, src, func() {
			if !works {
				first <- nil
			}
			works, pause = true, s.period
		})
		if !works {
			first <- err
			return
		}
		if !warned && ctx.Err() == nil {
			s.warn("telemetry: %s stopped (%v); it is restarted whenever it does, and the readings in between are missing", src.name, err)
			warned = true
		}
	}
}

// runOnce stamps and passes on the samples of one run of src, and returns why it ended.
func (s *sampler) runOnce(ctx context.Context, src source, alive func()) error {
	ctx, cancel := context.WithCancelCause(ctx)
	defer cancel(nil)
	watchdog := time.AfterFunc(s.silence, func() { cancel(fmt.Errorf("no sample for %s", s.silence)) })
	defer watchdog.Stop()
	err := src.run(ctx, func(sample parse.Sample) {
		watchdog.Reset(s.silence)
		sample.Time = unixTime(time.Now())
		s.emit(sample)
		alive()
	})
	return cmp.Or(context.Cause(ctx), err)
}

// unixTime returns t as the time of a sample.
func unixTime(t time.Time) float64 { return float64(t.UnixMicro()) / 1e6 }

// readings are a GPU's, in the order in which the programs are asked for them, and in the units of a sample.
type readings [9]number

const memoryTemp, throttle, joules = 2, 7, 8 // in readings

func (r readings) sample(gpu int) parse.Sample {
	r[memoryTemp].Known = r[memoryTemp].Value != 0 // DCGM gives 0 for memory that has no sensor
	return parse.Sample{
		GPU: gpu, Power: r[0], Temperature: r[1], MemoryTemp: r[memoryTemp], Clock: r[3], MemoryClock: r[4], Utilization: r[5], MemoryUtil: r[6],
		Throttle: model.Optional[parse.Throttle]{Value: parse.Throttle(r[throttle].Value), Known: r[throttle].Known}, Energy: r[joules],
	}
}

// parseDCGMI reads a row such as "GPU 0  312.5  61  55  1980  2619  97  43  0  8123456".
func parseDCGMI(line string) (parse.Sample, bool) {
	cells := strings.Fields(line)
	if len(cells) < 2 || cells[0] != "GPU" {
		return parse.Sample{}, false
	}
	if len(cells) != 2+len(readings{}) { // a field that the host engine left out is printed as blanks, so no cell can be placed
		cells = cells[:2]
	}
	return parseCells(cells[1:])
}

// parseSMI reads a row such as "0, 312.50, 61, [N/A], 1980, 2619, 97, 43, 0x0000000000000004". It has no energy.
func parseSMI(line string) (parse.Sample, bool) {
	cells := strings.Split(strings.ReplaceAll(line, " ", ""), ",")
	if len(cells) != 1+joules {
		return parse.Sample{}, false
	}
	return parseCells(cells)
}

func parseCells(cells []string) (parse.Sample, bool) {
	var r readings
	for i, cell := range cells[1:] {
		r[i] = reading(cell)
	}
	r[joules] = per(r[joules], 1000) // from mJ
	gpu, err := strconv.Atoi(cells[0])
	return r.sample(gpu), err == nil && gpu >= 0
}

// reading takes all but a number as missing: "N/A", "[Not Supported]", or a value that
// dcgmi has cut short with dots. So are the numbers with which DCGM marks a blank, which
// some releases of its exporter pass on.
func reading(cell string) number {
	const blank32, blankWide = 0x7ffffff0, 1 << 47
	if strings.HasPrefix(cell, "0x") {
		cell += "p0" // as ParseFloat takes it
	}
	v, err := strconv.ParseFloat(cell, 64)
	if err != nil || !(math.Abs(v) < blankWide) || blank32 <= v && v <= blank32+3 {
		return number{}
	}
	return model.Some(v)
}

// program is a source that prints a line for each sample.
func program(read func(line string) (parse.Sample, bool), args ...string) source {
	return source{name: args[0], run: func(ctx context.Context, emit func(parse.Sample)) error {
		cmd := external.Process(ctx, args)
		output, err := cmd.StdoutPipe()
		if err != nil {
			return err
		}
		cmd.Stderr = cmd.Stdout // both programs print some errors on either
		err = cmd.Start()
		if errors.Is(err, exec.ErrNotFound) {
			return errors.New("it is not on PATH")
		} else if err != nil {
			return err
		}
		defer context.AfterFunc(ctx, func() { _ = output.Close() })()
		said := "" // the last line, unless that was a sample
		for lines := bufio.NewScanner(output); lines.Scan(); {
			line := strings.TrimSpace(lines.Text())
			sample, ok := read(line)
			if ok {
				emit(sample)
				said = ""
			} else if line != "" {
				said = fmt.Sprintf(" after printing %.200q", line)
			}
		}
		_ = external.Kill(cmd) // it may only have closed its output
		return fmt.Errorf("%w%s", cmp.Or(cmd.Wait(), errors.New("it exited")), said)
	}}
}

// exporterSource scrapes dcgm-exporter.
func exporterSource(address string, period time.Duration) source {
	return source{name: "dcgm-exporter", run: func(ctx context.Context, emit func(parse.Sample)) error {
		exporter, err := backend.Keyless(backend.Options{URL: address})
		if err != nil {
			return err
		}
		defer exporter.Close()
		exporter.Base.Path = cmp.Or(exporter.Base.Path, "/metrics")
		for due := time.Now(); backend.Pause(ctx, time.Until(due)); due = due.Add(time.Since(due).Truncate(period) + period) {
			page, err := exporter.Get(ctx, exporter.Base.String())
			byGPU := parseMetrics(string(page))
			if len(byGPU) == 0 {
				return cmp.Or(err, errors.New("the page has no DCGM_FI_DEV_ metric of any GPU"))
			}
			for _, gpu := range slices.Sorted(maps.Keys(byGPU)) {
				emit(byGPU[gpu].sample(gpu))
			}
		}
		return ctx.Err()
	}}
}

// metricLine matches a field's name, its GPU and its value.
var metricLine = regexp.MustCompile(`(?m)^DCGM_FI_DEV_(\w+)\{(?:.*, *)?gpu="(\d{1,9})".*\} +(\S+)`)

// exported has the old names of the readings and those of dcgm-exporter 4.9, with how many of their units make ours.
var exported = [len(readings{})]map[string]float64{
	{"POWER_USAGE": 1, "BOARD_POWER_WATTS": 1},
	{"GPU_TEMP": 1, "GPU_TEMP_CELSIUS": 1},
	{"MEMORY_TEMP": 1, "MEMORY_TEMP_CELSIUS": 1},
	{"SM_CLOCK": 1, "SM_CLOCK_HERTZ": 1e6},
	{"MEM_CLOCK": 1, "MEMORY_CLOCK_HERTZ": 1e6},
	{"GPU_UTIL": 1, "GPU_UTIL_RATIO": 0.01},
	{"MEM_COPY_UTIL": 1, "MEMORY_UTIL_RATIO": 0.01},
	{"CLOCK_THROTTLE_REASONS": 1, "CLOCKS_EVENT_REASONS": 1},
	{"TOTAL_ENERGY_CONSUMPTION": 1000, "GPU_ENERGY_JOULES_TOTAL": 1},
}

// parseMetrics returns each GPU's readings. One that is shared among pods or MIG
// instances has each of them several times over, and they are not added up.
func parseMetrics(page string) map[int]readings {
	found := map[int]readings{}
	for _, metric := range metricLine.FindAllStringSubmatch(page, -1) {
		gpu, _ := strconv.Atoi(metric[2]) // a few digits
		r, v := found[gpu], reading(metric[3])
		for i, units := range exported {
			if v.Known && units[metric[1]] > 0 {
				r[i] = per(v, units[metric[1]])
			}
		}
		found[gpu] = r
	}
	return found
}
