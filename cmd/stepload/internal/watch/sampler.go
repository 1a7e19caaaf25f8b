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
	"stepcheck/model/document"
	"stepcheck/parse"
	"stepcheck/projector/external"
)

// GPUOptions are the flags of telemetry, and its keys in a plan.
type GPUOptions struct {
	Source   string        `name:"telemetry" yaml:"telemetry,omitempty" group:"Telemetry" placeholder:"SOURCE" help:"Sample this machine's GPUs with dcgmi, nvidia-smi or auto (the first that works), or any machine's at a dcgm-exporter URL."`
	Interval time.Duration `name:"telemetry-interval" yaml:"telemetry-interval,omitempty" group:"Telemetry" placeholder:"D" help:"Time between samples (default: 1s)."`
	GPUs     []int         `name:"gpus" yaml:"gpus,omitempty,flow" group:"Telemetry" placeholder:"N" help:"The GPUs that the server uses, by index (default: all)."`
}

const (
	auto      = "auto"
	dcgmi     = "dcgmi"
	nvidiaSMI = "nvidia-smi"

	shortestInterval = 10 * time.Millisecond
)

// Period returns the time between samples.
func (o GPUOptions) Period() time.Duration { return cmp.Or(o.Interval, time.Second) }

// Check reports what is wrong with the options.
func (o GPUOptions) Check() error {
	names := []string{auto, dcgmi, nvidiaSMI}
	if o.Source != "" && !isURL(o.Source) && !slices.Contains(names, o.Source) {
		return fmt.Errorf("%w\nFor dcgm-exporter, give its URL, such as http://127.0.0.1:9400/metrics",
			document.Unknown("telemetry source", o.Source, names))
	}
	if o.Period() < shortestInterval {
		return fmt.Errorf("telemetry-interval must be at least %s, not %s", shortestInterval, o.Interval)
	}
	return CheckGPUs(o.GPUs)
}

// CheckGPUs reports what is wrong with a list of GPUs.
func CheckGPUs(gpus []int) error {
	for i, n := range gpus {
		if n < 0 || slices.Contains(gpus[:i], n) {
			return fmt.Errorf("gpus must be different indices from 0 up, not %s", ListGPUs(gpus))
		}
	}
	return nil
}

// ListGPUs joins indices with commas, as NVIDIA's tools take them.
func ListGPUs(gpus []int) string {
	return strings.ReplaceAll(strings.Trim(fmt.Sprint(gpus), "[]"), " ", ",")
}

func isURL(source string) bool {
	return strings.HasPrefix(source, "http://") || strings.HasPrefix(source, "https://")
}

// A source gives samples until it fails or its context ends.
type source struct {
	name string
	run  func(ctx context.Context, emit func(parse.Sample)) error
}

func (o GPUOptions) sources() []source {
	switch o.Source {
	case auto:
		return []source{dcgmiSource(o.Period()), smiSource(o.Period())}
	case dcgmi:
		return []source{dcgmiSource(o.Period())}
	case nvidiaSMI:
		return []source{smiSource(o.Period())}
	}
	return []source{exporterSource(o.Source, o.Period())}
}

// A sampler keeps one source running, and starts it again if it dies or falls silent.
type sampler struct {
	period  time.Duration
	silence time.Duration // after which a source is taken to hang
	emit    func(parse.Sample)
	warn    func(string)

	stop context.CancelFunc
	done sync.WaitGroup
}

// startSampler returns once the source has given a sample, so that a source which cannot work
// is an error before any load is sent. Emit is called from one goroutine at a time.
func startSampler(ctx context.Context, o GPUOptions, emit func(parse.Sample), warn func(string)) (*sampler, error) {
	s := &sampler{period: o.Period(), silence: 20*time.Second + 3*o.Period(), emit: emit, warn: warn}
	err := s.start(ctx, o.sources())
	if err != nil {
		return nil, fmt.Errorf("no telemetry: %w", err)
	}
	return s, nil
}

func (s *sampler) start(ctx context.Context, sources []source) error {
	ctx, s.stop = context.WithCancel(ctx)
	var failures []error
	for _, src := range sources {
		first := make(chan error, 1)
		s.done.Go(func() { s.keepRunning(ctx, src, first) })
		err := <-first
		if err == nil {
			return nil
		}
		failures = append(failures, fmt.Errorf("%s: %w", src.name, err))
	}
	s.Stop()
	return errors.Join(failures...)
}

// Stop ends the source, and waits for it.
func (s *sampler) Stop() {
	s.stop()
	s.done.Wait()
}

// keepRunning sends nil on first at the first sample, or else the error of a source that gave none.
func (s *sampler) keepRunning(ctx context.Context, src source, first chan<- error) {
	const longestPause = 30 * time.Second
	works, warned, pause := false, false, s.period
	for {
		err := s.runOnce(ctx, src, func() {
			if !works {
				first <- nil
			}
			works, pause = true, s.period
		})
		switch {
		case !works:
			first <- err
			return
		case ctx.Err() != nil:
			return
		case !warned:
			s.warn(fmt.Sprintf("telemetry: %s stopped (%v); it is restarted whenever it does, and the readings in between are missing", src.name, err))
			warned = true
		}
		if !backend.Pause(ctx, pause) {
			return
		}
		pause = min(2*pause, longestPause)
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
	if ctx.Err() != nil {
		return context.Cause(ctx)
	}
	return err
}

// unixTime returns t as the time of a sample.
func unixTime(t time.Time) float64 { return float64(t.UnixMicro()) / 1e6 }

// dcgmiSource asks for power as field 155, which every release of DCGM has.
func dcgmiSource(period time.Duration) source {
	return program(parseDCGMI, dcgmi, "dmon", "-e", "155,150,140,100,101,203,204,112,156", "-d", milliseconds(period))
}

// parseDCGMI reads a row such as "GPU 0  312.5  61  55  1980  2619  97  43  0  8123456".
func parseDCGMI(line string) (parse.Sample, bool) {
	cells := strings.Fields(line)
	if len(cells) < 2 || cells[0] != "GPU" {
		return parse.Sample{}, false
	}
	cells = cells[1:]
	if len(cells) != commonCells+1 {
		// A field that the host engine left out is printed as blanks, so no cell can be placed.
		cells = append(cells[:1], make([]string, commonCells)...)
	}
	s, ok := parseCells(cells)
	s.Energy = reading(cells[commonCells])
	s.Energy.Value /= 1000 // from mJ
	s.MemoryTemp = sensedTemp(s.MemoryTemp.Value)
	return s, ok
}

// sensedTemp takes 0 as missing: it is what DCGM gives for memory that has no sensor.
func sensedTemp(v float64) model.Optional[float64] {
	return model.Optional[float64]{Value: v, Known: v != 0}
}

// smiSource asks for the throttle reasons by their old name, which new drivers still take.
func smiSource(period time.Duration) source {
	const query = "index,power.draw,temperature.gpu,temperature.memory,clocks.sm,clocks.mem," +
		"utilization.gpu,utilization.memory,clocks_throttle_reasons.active"
	return program(parseSMI, nvidiaSMI, "--query-gpu="+query, "--format=csv,noheader,nounits", "-lms", milliseconds(period))
}

// parseSMI reads a row such as "0, 312.50, 61, [N/A], 1980, 2619, 97, 43, 0x0000000000000004".
func parseSMI(line string) (parse.Sample, bool) {
	cells := strings.Split(strings.ReplaceAll(line, " ", ""), ",")
	if len(cells) != commonCells {
		return parse.Sample{}, false
	}
	return parseCells(cells)
}

// commonCells is how many cells both programs are asked for in one order.
const commonCells = 9

func parseCells(cells []string) (parse.Sample, bool) {
	index, err := strconv.Atoi(cells[0])
	s := parse.Sample{
		GPU: index, Power: reading(cells[1]), Temperature: reading(cells[2]), MemoryTemp: reading(cells[3]),
		Clock: reading(cells[4]), MemoryClock: reading(cells[5]), Utilization: reading(cells[6]), MemoryUtil: reading(cells[7]),
	}
	if mask, err := strconv.ParseUint(cells[8], 0, 64); err == nil {
		s.Throttle = model.Some(parse.Throttle(mask))
	}
	return s, err == nil && index >= 0
}

// reading takes all but a number as missing: "N/A", "[Not Supported]", or a value that
// dcgmi has cut short with dots. So are the numbers with which DCGM marks a blank, which
// some releases of its exporter pass on.
func reading(cell string) model.Optional[float64] {
	const blank32, blankWide = 0x7ffffff0, 1 << 47
	v, err := strconv.ParseFloat(cell, 64)
	if err != nil || !(math.Abs(v) < blankWide) || blank32 <= v && v <= blank32+3 {
		return model.Optional[float64]{}
	}
	return model.Some(v)
}

func milliseconds(d time.Duration) string { return strconv.FormatInt(d.Milliseconds(), 10) }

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
		exporter, err := backend.Exporter(address)
		if err != nil {
			return err
		}
		defer exporter.Close()
		for due := time.Now(); backend.Pause(ctx, time.Until(due)); due = due.Add(time.Since(due).Truncate(period) + period) {
			page, err := exporter.Scrape(ctx)
			if err != nil {
				_, why := exporter.Explain(err)
				return errors.New(why)
			}
			samples := parseMetrics(string(page))
			if len(samples) == 0 {
				return errors.New("the page has no DCGM_FI_DEV_ metric of any GPU")
			}
			for _, s := range samples {
				emit(s)
			}
		}
		return ctx.Err()
	}}
}

// metricLine matches a field's name, its GPU and its value.
var metricLine = regexp.MustCompile(`(?m)^DCGM_FI_DEV_(\w+)\{(?:.*, *)?gpu="(\d{1,9})".*\} +(\S+)`)

// parseMetrics returns a sample for each GPU. A GPU that is shared among pods or MIG
// instances has each of its readings several times over, and they are not added up.
func parseMetrics(page string) []parse.Sample {
	found := map[int]parse.Sample{}
	for _, metric := range metricLine.FindAllStringSubmatch(page, -1) {
		index, _ := strconv.Atoi(metric[2]) // a few digits
		s := found[index]
		s.GPU = index
		v := reading(metric[3])
		if v.Known {
			setField(&s, metric[1], v.Value)
		}
		found[index] = s
	}
	return slices.SortedFunc(maps.Values(found), func(a, b parse.Sample) int { return a.GPU - b.GPU })
}

// setField knows each field by its old name and by that of dcgm-exporter 4.9, which
// changed several units too.
func setField(s *parse.Sample, name string, v float64) {
	switch name {
	case "POWER_USAGE", "BOARD_POWER_WATTS":
		s.Power = model.Some(v)
	case "TOTAL_ENERGY_CONSUMPTION":
		s.Energy = model.Some(v / 1000)
	case "GPU_ENERGY_JOULES_TOTAL":
		s.Energy = model.Some(v)
	case "GPU_TEMP", "GPU_TEMP_CELSIUS":
		s.Temperature = model.Some(v)
	case "MEMORY_TEMP", "MEMORY_TEMP_CELSIUS":
		s.MemoryTemp = sensedTemp(v)
	case "SM_CLOCK":
		s.Clock = model.Some(v)
	case "SM_CLOCK_HERTZ":
		s.Clock = model.Some(v / 1e6)
	case "MEM_CLOCK":
		s.MemoryClock = model.Some(v)
	case "MEMORY_CLOCK_HERTZ":
		s.MemoryClock = model.Some(v / 1e6)
	case "GPU_UTIL":
		s.Utilization = model.Some(v)
	case "GPU_UTIL_RATIO":
		s.Utilization = model.Some(v * 100)
	case "MEM_COPY_UTIL":
		s.MemoryUtil = model.Some(v)
	case "MEMORY_UTIL_RATIO":
		s.MemoryUtil = model.Some(v * 100)
	case "CLOCK_THROTTLE_REASONS", "CLOCKS_EVENT_REASONS":
		s.Throttle = model.Some(parse.Throttle(v))
	}
}
