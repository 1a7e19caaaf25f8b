package parse

import (
	"cmp"
	"errors"
	"fmt"
	"io"
	"slices"
	"strconv"
	"strings"

	"stepcheck/model"
	"stepcheck/model/document"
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
	name string
	like string // matches what other tools, and people, call it
	in   func(*Sample) *model.Optional[float64]
}

// readings are in the order that they are written.
var readings = []reading{
	{"power_w", "power|watt", func(s *Sample) *model.Optional[float64] { return &s.Power }},
	{"energy_j", "energy", func(s *Sample) *model.Optional[float64] { return &s.Energy }},
	{"gpu_temp_c", "temp", func(s *Sample) *model.Optional[float64] { return &s.Temperature }},
	{"memory_temp_c", "mem.*temp|temp.*mem", func(s *Sample) *model.Optional[float64] { return &s.MemoryTemp }},
	{"sm_clock_mhz", "clock|clk", func(s *Sample) *model.Optional[float64] { return &s.Clock }},
	{"memory_clock_mhz", "mem.*clock|clock.*mem", func(s *Sample) *model.Optional[float64] { return &s.MemoryClock }},
	{"gpu_util_pct", "util", func(s *Sample) *model.Optional[float64] { return &s.Utilization }},
	{"memory_util_pct", "mem.*util|util.*mem", func(s *Sample) *model.Optional[float64] { return &s.MemoryUtil }},
}

// telemetryColumns returns the time, the GPU, and then what is read of it.
func telemetryColumns() table.Columns[Sample] {
	columns := table.Columns[Sample]{
		{Name: "time_s", Need: true, Read: readSampleTime},
		{Name: "gpu", Like: `^((gpu|device)?(index|id)|device)$`, Read: func(s *Sample, c table.Cell) { s.GPU = c.Count() }},
	}
	for _, r := range readings {
		columns = append(columns, table.Column[Sample]{Name: r.name, Like: r.like, Read: func(s *Sample, c table.Cell) {
			if isReading(c) {
				*r.in(s) = model.Some(c.Float())
			}
		}})
	}
	return append(columns, table.Column[Sample]{Name: "throttle", Like: "throttl", Read: readThrottle})
}

// isReading tells a reading from the "N/A", or the reason in brackets, that NVIDIA's tools write where there is none.
func isReading(c table.Cell) bool {
	return !strings.HasPrefix(c.Text(), "[") && !strings.EqualFold(c.Text(), "N/A")
}

// readSampleTime takes a date or a number.
func readSampleTime(s *Sample, c table.Cell) {
	at, ok := document.ParseDate(c.Text())
	if ok {
		s.Time = float64(at.UnixMicro()) / 1e6
		return
	}
	s.Time = c.Float()
	unit := document.UnixUnit(s.Time)
	if unit != "" {
		c.Fail(fmt.Errorf("it is Unix time in %s; write it in seconds", unit))
	}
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
	if t == 0 {
		return "none"
	}
	var names []string
	for bit, name := range throttleReasons {
		if t&(1<<bit) != 0 {
			names = append(names, name)
		}
	}
	rest := t >> len(throttleReasons) << len(throttleReasons)
	if rest != 0 {
		names = append(names, fmt.Sprintf("%#x", uint64(rest)))
	}
	return strings.Join(names, " ")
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

// A TelemetryReader streams the samples of a telemetry file, in the file's order. It needs only the
// time and one reading. An empty cell is a missing reading, and a file with no gpu column is of GPU 0.
type TelemetryReader struct {
	name     string
	rows     *table.Reader
	columns  table.Columns[Sample]
	warnings []model.Warning
}

// NewTelemetryReader reads the header row. Errors name the file as name.
func NewTelemetryReader(text io.Reader, name string) (*TelemetryReader, error) {
	r := &TelemetryReader{name: name, columns: telemetryColumns()}
	file, err := table.NewFile(text, name)
	if err == nil {
		r.rows, err = table.NewCSV(file, table.Options{Header: r.columns[:1].Names()})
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
		message := fmt.Sprintf("%.40q is not used; if it is %s, give it that name", key, name)
		r.warnings = append(r.warnings, model.Warning{Position: model.Position{File: r.name}, Kind: "unused column", Message: message})
	}
	if header.Cell(r.columns[2:].Names()...).Key() == "" {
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
	if err != nil && !errors.Is(err, io.EOF) {
		return fmt.Errorf("%s: %w", model.Position{File: r.name, Line: r.rows.Line()}, err)
	}
	return err
}

// A TelemetryWriter writes a telemetry file. It does not buffer, and writes each row in one
// call, so that an interrupted run keeps what it measured.
type TelemetryWriter struct {
	w   io.Writer
	row []byte
}

// NewTelemetryWriter writes the header row.
func NewTelemetryWriter(w io.Writer) (*TelemetryWriter, error) {
	header := "time_s,gpu,"
	for _, r := range readings {
		header += r.name + ","
	}
	_, err := io.WriteString(w, header+"throttle\n")
	if err != nil {
		return nil, err
	}
	return &TelemetryWriter{w: w}, nil
}

// Write appends a sample. Its time is kept to the millisecond.
func (w *TelemetryWriter) Write(s Sample) error {
	row := strconv.AppendFloat(w.row[:0], s.Time, 'f', 3, 64)
	row = strconv.AppendInt(append(row, ','), int64(s.GPU), 10)
	for _, r := range readings {
		row = append(row, ',')
		reading := r.in(&s)
		if reading.Known {
			row = strconv.AppendFloat(row, reading.Value, 'f', -1, 64)
		}
	}
	row = append(row, ',')
	if s.Throttle.Known {
		row = append(row, s.Throttle.Value.String()...)
	}
	w.row = append(row, '\n')
	_, err := w.w.Write(w.row)
	return err
}
