package parse

import (
	"cmp"
	"errors"
	"fmt"
	"io"
	"math"
	"slices"
	"strconv"
	"strings"
	"time"

	"github.com/samber/lo"

	"stepcheck/model"
	"stepcheck/model/document"
	"stepcheck/parse/internal/stream"
	"stepcheck/parse/table"
)

// A Sample is one GPU's readings at one time.
type Sample struct {
	Time float64 // Unix seconds, like the start times in the recorder's step log
	GPU  int     // the driver's index

	Power       model.Optional[float64] // W
	Energy      model.Optional[float64] // J, a counter with an arbitrary start
	Temperature model.Optional[float64] // of the GPU, in °C
	MemoryTemp  model.Optional[float64] // °C
	Clock       model.Optional[float64] // of the multiprocessors, in MHz
	MemoryClock model.Optional[float64] // MHz
	Utilization model.Optional[float64] // percent of the time that a kernel ran
	MemoryUtil  model.Optional[float64] // percent of the time that memory was read or written
	Throttle    model.Optional[Throttle]
}

// A reading is a column of the telemetry file that holds a number.
type reading struct {
	name, unit string
	in         func(*Sample) *model.Optional[float64]
	vendors    string // what nvidia-smi and amd-smi call it, best first
	like       string // matches what other tools, and people, do
}

// readings are in the order that they are written.
var readings = []reading{
	{"power_w", "W", func(s *Sample) *model.Optional[float64] { return &s.Power },
		"power.draw power.draw.average power.draw.instant socket_power current_socket_power average_socket_power power_usage", "power|watt"},
	{"energy_j", "J", func(s *Sample) *model.Optional[float64] { return &s.Energy }, "total_energy_consumption", "energy"},
	{"gpu_temp_c", "C", func(s *Sample) *model.Optional[float64] { return &s.Temperature }, "temperature.gpu hotspot hotspot_temperature edge", "temp"},
	{"memory_temp_c", "C", func(s *Sample) *model.Optional[float64] { return &s.MemoryTemp }, "temperature.memory memory_temperature", "mem.*temp|temp.*mem"},
	{"sm_clock_mhz", "MHz", func(s *Sample) *model.Optional[float64] { return &s.Clock },
		"clocks.current.sm clocks.sm clocks.current.graphics clocks.gr gfx_0_clk gfx_clk gfx_clock", "clock|clk"},
	{"memory_clock_mhz", "MHz", func(s *Sample) *model.Optional[float64] { return &s.MemoryClock },
		"clocks.current.memory clocks.mem mem_0_clk mem_clk mem_clock", "mem.*clock|clock.*mem"},
	{"gpu_util_pct", "%", func(s *Sample) *model.Optional[float64] { return &s.Utilization }, "utilization.gpu gfx_activity gfx", "util"},
	{"memory_util_pct", "%", func(s *Sample) *model.Optional[float64] { return &s.MemoryUtil }, "utilization.memory umc_activity", "mem.*util|util.*mem"},
}

func (r reading) read(s *Sample, c table.Cell) {
	if isReading(c) {
		*r.in(s) = model.Some(c.Float(r.unit, "°"))
	}
}

// throttleFlags are nvidia-smi's columns for single reasons, by their bits.
var throttleFlags = []string{
	"gpu_idle", "applications_clocks_setting", "sw_power_cap", "hw_slowdown", "sync_boost", "sw_thermal_slowdown", "hw_thermal_slowdown", "hw_power_brake_slowdown",
}

// telemetryColumns returns the time, two that tell the GPU, and then what is read of it.
func telemetryColumns() table.Columns[Sample] {
	ids := map[string]int{} // GPUs without an index are numbered as they appear
	columns := table.Columns[Sample]{
		{Name: "time_s", Also: "timestamp", Need: true, Read: readSampleTime},
		{Name: "uuid", Also: "pci.bus_id serial", Read: func(s *Sample, c table.Cell) {
			s.GPU = lo.ValueOr(ids, c.Text(), len(ids))
			if len(ids) < maxProcesses {
				ids[c.Text()] = s.GPU
			}
		}},
		{Name: "gpu", Also: "index", Like: `^((gpu|device)?(index|id)|device)$`, Read: func(s *Sample, c table.Cell) { s.GPU = c.Count() }},
	}
	for _, r := range readings {
		withUnits := strings.ReplaceAll(r.vendors+" ", " ", r.unit+" ")
		columns = append(columns, table.Column[Sample]{Name: r.name, Also: withUnits + r.vendors, Like: r.like, Read: r.read})
	}
	for bit, name := range throttleFlags {
		columns = append(columns, table.Column[Sample]{Name: "clocks_event_reasons." + name, Also: "clocks_throttle_reasons." + name, Read: func(s *Sample, c table.Cell) {
			if isReading(c) && c.Choice("active", "not active") == "active" {
				s.Throttle.Value |= 1 << bit
			}
			s.Throttle.Known = s.Throttle.Known || isReading(c)
		}})
	}
	return append(columns,
		table.Column[Sample]{Name: "throttle", Also: "clocks_event_reasons.active clocks_throttle_reasons.active", Read: readThrottle},
		table.Column[Sample]{Name: "mem", Read: readAMDMemory})
}

// readAMDMemory reads the column that "amd-smi metric" has among the temperatures, and "amd-smi monitor" beside the utilisation.
func readAMDMemory(s *Sample, c table.Cell) {
	const temperature, utilization = 3, 7 // in readings
	if c.Row().Cell("hotspot", "edge").Key() != "" {
		readings[temperature].read(s, c)
	} else if c.Row().Cell("gfx").Key() != "" {
		readings[utilization].read(s, c)
	}
}

// isReading tells a reading from the "N/A", or the reason in brackets, that the vendors' tools write where there is none.
func isReading(c table.Cell) bool {
	return !strings.HasPrefix(c.Text(), "[") && !strings.EqualFold(c.Text(), "N/A") && !strings.EqualFold(c.Text(), "NaN")
}

// readSampleTime takes a date, or Unix time in any unit.
func readSampleTime(s *Sample, c table.Cell) {
	at, ok := document.ParseDate(c.Text())
	if ok {
		s.Time = float64(at.UnixMicro()) / 1e6
		return
	}
	s.Time = c.Float()
	s.Time /= document.PerSecond(cmp.Or(document.UnixUnit(s.Time), "s"))
}

// TimeBeside returns the sample's time as a log has it that began at a Unix time. If the log's
// timestamps have no year, that is the same date in the year that they were given.
func (s *Sample) TimeBeside(logStart float64) float64 {
	const year = 365.25 * 24 * 60 * 60
	if time.Unix(int64(logStart), 0).UTC().Year() != stream.FirstYear {
		return s.Time
	}
	years := int(math.Round((s.Time - logStart) / year))
	return float64(time.UnixMicro(int64(s.Time*1e6)).UTC().AddDate(-years, 0, 0).UnixMicro()) / 1e6
}

// Throttle is NVIDIA's bit mask of the reasons why a GPU runs below its top clock.
type Throttle uint64

// throttleReasons names the bits, lowest first.
var throttleReasons = []string{
	"idle", "clock-setting", "power-cap", "hw-slowdown", "sync-boost", "sw-thermal", "hw-thermal", "power-brake", "display",
}

// Forced drops the reasons that are no fault: an idle GPU, and clocks that someone set.
// What is left was forced on the GPU, by heat, power or another GPU.
func (t Throttle) Forced() Throttle {
	const idle, clockSetting, display = 0x1, 0x2, 0x100
	return t &^ (idle | clockSetting | display)
}

// String returns the reasons joined by spaces, as in "power-cap sw-thermal", or "none".
// Bits that have no name come last, in hexadecimal.
func (t Throttle) String() string {
	names := lo.Filter(throttleReasons, func(_ string, bit int) bool { return t&(1<<bit) != 0 })
	rest := t >> len(throttleReasons) << len(throttleReasons)
	if rest != 0 {
		names = append(names, fmt.Sprintf("%#x", uint64(rest)))
	}
	return cmp.Or(strings.Join(names, " "), "none")
}

// readThrottle reads what String writes, or a mask in decimal or hexadecimal.
func readThrottle(s *Sample, c table.Cell) {
	if !isReading(c) {
		return
	}
	s.Throttle.Known = true
	for word := range strings.FieldsSeq(strings.ToLower(c.Text())) {
		bit := slices.Index(throttleReasons, word)
		mask, err := strconv.ParseUint(word, 0, 64)
		switch {
		case bit >= 0:
			s.Throttle.Value |= 1 << bit
		case err == nil:
			s.Throttle.Value |= Throttle(mask)
		case word != "none":
			c.Fail(document.Unknown("reason", word, throttleReasons))
		}
	}
}

// A TelemetryReader streams the samples of a telemetry file, ours or the CSV of nvidia-smi or amd-smi,
// in the file's order. It needs only the
// time and one reading. An empty cell is a missing reading, and a file with no gpu column is of GPU 0.
type TelemetryReader struct {
	name     string
	rows     *table.Reader
	columns  table.Columns[Sample]
	warnings []model.Warning
	read     int // rows
}

// NewTelemetryReader reads the header row. Errors name the file as name. The number format is that of [Options].
func NewTelemetryReader(text io.Reader, name, numberFormat string) (*TelemetryReader, error) {
	r := &TelemetryReader{name: name, columns: telemetryColumns()}
	file, err := table.NewFile(text, name)
	if err == nil {
		r.rows, err = table.NewCSV(file, table.Options{Header: r.columns[:1].Names(), NumberFormat: numberFormat})
	}
	if err == nil {
		err = r.checkHeader(r.rows.Row())
	}
	if err != nil {
		return nil, fmt.Errorf("%s is not a telemetry file: %w", name, err)
	}
	return r, nil
}

func (r *TelemetryReader) checkHeader(header *table.Row) error {
	for key, name := range r.columns.Unused(header) {
		if r.columns.Cell(header, name).Key() != "" { // a vendor has several for one reading
			continue
		}
		message := fmt.Sprintf("%.40q is not used; if it is %s, give it that name", key, name)
		r.warnings = append(r.warnings, model.Warning{Position: model.Position{File: r.name}, Kind: "unused column", Message: message})
	}
	if header.Cell(r.columns[3:].Names()...).Key() == "" {
		return cmp.Or(header.Err(), errors.New("it has no column of readings, such as power_w"))
	}
	return r.columns.Check(header)
}

// Warnings names each column that is not read, though it looks like one that the file lacks.
func (r *TelemetryReader) Warnings() []model.Warning { return r.warnings }

// Read fills s with the next sample, and returns io.EOF after the last one.
func (r *TelemetryReader) Read(s *Sample) error {
	*s = Sample{}
	err := r.rows.NextData()
	if err == nil {
		err = r.columns.Read(r.rows.Row(), s)
	}
	_, isRows := errors.AsType[table.RowError](err)
	if isRows && r.rows.Row().OpenEnd && r.read > 0 { // a tool that is stopped leaves a part of its last line
		return io.EOF
	}
	r.read++
	if err != nil && !errors.Is(err, io.EOF) {
		return fmt.Errorf("%s: %w", model.Position{File: r.name, Line: r.rows.Line()}, err)
	}
	return err
}

// A TelemetryWriter writes a telemetry file. It does not buffer, and writes each row in one
// call, so that an interrupted run keeps what it measured.
type TelemetryWriter struct{ w io.Writer }

// NewTelemetryWriter writes the header row.
func NewTelemetryWriter(w io.Writer) (*TelemetryWriter, error) {
	names := lo.Map(readings, func(r reading, _ int) string { return r.name })
	_, err := fmt.Fprintf(w, "time_s,gpu,%s,throttle\n", strings.Join(names, ","))
	return &TelemetryWriter{w}, err
}

// Write appends a sample. Its time is kept to the millisecond.
func (w *TelemetryWriter) Write(s Sample) error {
	cells := make([]string, len(readings)+1)
	for i, r := range readings {
		if r.in(&s).Known {
			cells[i] = strconv.FormatFloat(r.in(&s).Value, 'f', -1, 64)
		}
	}
	if s.Throttle.Known {
		cells[len(readings)] = s.Throttle.Value.String()
	}
	_, err := fmt.Fprintf(w.w, "%.3f,%d,%s\n", s.Time, s.GPU, strings.Join(cells, ","))
	return err
}
