package parse

import (
	"errors"
	"fmt"
	"io"
	"regexp"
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

// The file's columns, in the order that they are written.
const (
	timeColumn     = "time_s"
	gpuColumn      = "gpu"
	throttleColumn = "throttle"
)

var readingColumns = [...]string{
	"power_w", "energy_j", "gpu_temp_c", "memory_temp_c", "sm_clock_mhz", "memory_clock_mhz", "gpu_util_pct", "memory_util_pct",
}

// readings returns the fields that readingColumns names.
func (s *Sample) readings() [len(readingColumns)]*model.Optional[float64] {
	return [...]*model.Optional[float64]{
		&s.Power, &s.Energy, &s.Temperature, &s.MemoryTemp, &s.Clock, &s.MemoryClock, &s.Utilization, &s.MemoryUtil,
	}
}

// Throttle is NVIDIA's bit mask of the throttleReasons why a GPU runs below its top clock.
type Throttle uint64

// throttleReasons names the bits, lowest first.
var throttleReasons = []string{
	"idle", "clock-setting", "power-cap", "hw-slowdown", "sync-boost", "sw-thermal", "hw-thermal", "power-brake", "display",
}

// Forced drops the throttleReasons that are no fault: an idle GPU, and clocks that someone set.
// What is left was forced on the GPU, by heat, power or another GPU.
func (t Throttle) Forced() Throttle {
	const idle, clockSetting, display = 0x1, 0x2, 0x100
	return t &^ (idle | clockSetting | display)
}

// String returns the throttleReasons joined by spaces, as in "power-cap sw-thermal", or "none".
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

// parseThrottle reads what String writes, or a mask in decimal or hexadecimal.
func parseThrottle(text string) (Throttle, error) {
	var t Throttle
	for word := range strings.FieldsSeq(strings.ToLower(text)) {
		bit := slices.Index(throttleReasons, word)
		if bit >= 0 {
			t |= 1 << bit
		} else if mask, err := strconv.ParseUint(word, 0, 64); err == nil {
			t |= Throttle(mask)
		} else if word != "none" {
			return 0, document.Unknown("throttle reason", word, throttleReasons)
		}
	}
	return t, nil
}

// A TelemetryReader streams the samples of a telemetry file, in the file's order.
//
// It finds columns by name, needs only the time and one reading, and passes over
// columns that it does not know. A file with no gpu column is of GPU 0.
type TelemetryReader struct {
	name                string
	rows                *table.Reader
	time, gpu, throttle int
	readings            [len(readingColumns)]int
}

// NewTelemetryReader reads the header row. Errors name the file as name.
func NewTelemetryReader(r io.Reader, name string) (*TelemetryReader, error) {
	reader := &TelemetryReader{name: name}
	err := reader.open(r)
	if err != nil {
		return nil, fmt.Errorf("%s is not a telemetry file: %w", name, err)
	}
	return reader, nil
}

func (r *TelemetryReader) open(file io.Reader) (err error) {
	r.rows, err = table.NewReader(file, timeColumn)
	if err != nil {
		return err
	}
	find := func(name string) int {
		column, twice := r.rows.Column(name)
		err = errors.Join(err, twice)
		return column
	}
	r.time, r.gpu, r.throttle = find(timeColumn), find(gpuColumn), find(throttleColumn)
	for i, name := range readingColumns {
		r.readings[i] = find(name)
	}
	if err == nil && max(r.throttle, slices.Max(r.readings[:])) < 0 {
		return fmt.Errorf("it has no column of readings, such as %s", readingColumns[0])
	}
	return err
}

// likeColumn matches what NVIDIA's tools, and people, call a GPU's index and its readings.
var likeColumn = regexp.MustCompile(`(?i)^((gpu|device).?)?(index|id)$|^device$|power|watt|energy|temp|clock|util|throttl`)

// Warnings names each column that is not read, though it looks like one that the file lacks.
func (r *TelemetryReader) Warnings() (warnings []model.Warning) {
	read := append([]int{r.time, r.gpu, r.throttle}, r.readings[:]...)
	for i, name := range r.rows.Header() {
		if likeColumn.MatchString(name) && !slices.Contains(read, i) && slices.Contains(read, -1) {
			message := fmt.Sprintf("%.40q is not used; the columns are %s, %s and %s", name, gpuColumn, strings.Join(readingColumns[:], ", "), throttleColumn)
			warnings = append(warnings, model.Warning{Position: model.Position{File: r.name}, Kind: "unused column", Message: message})
		}
	}
	return warnings
}

// Read fills s with the next sample, and returns io.EOF after the last one.
func (r *TelemetryReader) Read(s *Sample) error {
	err := r.rows.Next()
	for errors.Is(err, table.ErrSummary) { // a row without a time is no sample
		err = r.rows.Next()
	}
	if err == nil {
		err = r.fill(s)
	}
	row, ok := errors.AsType[*table.RowError](err)
	if ok {
		return fmt.Errorf("%s: %w", model.Position{File: r.name, Line: row.Line}, row.Err)
	}
	if err != nil && !errors.Is(err, io.EOF) {
		return fmt.Errorf("%s: %w", r.name, err)
	}
	return err
}

func (r *TelemetryReader) fill(s *Sample) (err error) {
	*s = Sample{}
	s.Time, err = r.seconds()
	if err != nil {
		return err
	}
	if r.gpu >= 0 {
		s.GPU, err = r.rows.Int(r.gpu)
		if err != nil {
			return err
		}
	}
	for i, reading := range s.readings() {
		reading.Known = r.has(r.readings[i])
		if reading.Known {
			reading.Value, err = r.rows.Float(r.readings[i])
			if err != nil {
				return err
			}
		}
	}
	s.Throttle.Known = r.has(r.throttle)
	if s.Throttle.Known {
		s.Throttle.Value, err = parseThrottle(r.rows.Text(r.throttle))
		if err != nil {
			return &table.RowError{Line: r.rows.Line(), Err: err}
		}
	}
	return nil
}

// seconds reads the row's time, as a date or a number.
func (r *TelemetryReader) seconds() (float64, error) {
	at, ok := document.ParseDate(r.rows.Text(r.time))
	if ok {
		return float64(at.UnixMicro()) / 1e6, nil
	}
	seconds, err := r.rows.Float(r.time)
	unit := document.UnixUnit(seconds)
	if unit != "" {
		err = &table.RowError{Line: r.rows.Line(), Err: fmt.Errorf("%s is Unix time in %s; write it in seconds", timeColumn, unit)}
	}
	return seconds, err
}

// has reports whether a cell holds a reading. NVIDIA's tools write "N/A", or a reason
// in brackets, where there is none.
func (r *TelemetryReader) has(column int) bool {
	text := r.rows.Text(column)
	return text != "" && text[0] != '[' && !strings.EqualFold(text, "N/A")
}

// A TelemetryWriter writes a telemetry file. It does not buffer, and writes each row in one
// call, so that an interrupted run keeps what it measured.
type TelemetryWriter struct {
	w   io.Writer
	row []byte
}

// NewTelemetryWriter writes the header row.
func NewTelemetryWriter(w io.Writer) (*TelemetryWriter, error) {
	header := timeColumn + "," + gpuColumn + "," + strings.Join(readingColumns[:], ",") + "," + throttleColumn + "\n"
	_, err := io.WriteString(w, header)
	if err != nil {
		return nil, err
	}
	return &TelemetryWriter{w: w}, nil
}

// Write appends a sample. Its time is kept to the millisecond.
func (w *TelemetryWriter) Write(s Sample) error {
	row := strconv.AppendFloat(w.row[:0], s.Time, 'f', 3, 64)
	row = strconv.AppendInt(append(row, ','), int64(s.GPU), 10)
	for _, reading := range s.readings() {
		row = append(row, ',')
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
