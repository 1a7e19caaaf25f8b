package replay

import (
	"bytes"
	"encoding/binary"
	"encoding/csv"
	"io"
	"math/bits"
	"strconv"
	"strings"

	"stepcheck/model/human"
)

// The rows of the CSV files that grow with the log are built by hand, since encoding/csv and
// shortest-form floats would take longer than reading the log. Text still goes through encoding/csv.

const flushAt = 128 << 10

// A rowFile is a CSV in the making. Each field is followed by a comma, which end turns into a newline.
type rowFile struct {
	w   io.Writer
	buf []byte
}

func newRowFile(w io.Writer, header string) rowFile {
	return rowFile{w: w, buf: append(make([]byte, 0, flushAt+flushAt/8), header+"\n"...)}
}

func (f *rowFile) raw(field string) { f.buf = append(append(f.buf, field...), ',') }

func (f *rowFile) count(n int) { f.buf = append(appendCount(f.buf, n), ',') }

func (f *rowFile) number(v float64) { f.buf = append(appendNumber(f.buf, v), ',') }

// numberIf writes v, or leaves the field empty.
func (f *rowFile) numberIf(known bool, v float64) {
	if known {
		f.number(v)
	} else {
		f.buf = append(f.buf, ',')
	}
}

func (f *rowFile) end() error {
	f.buf[len(f.buf)-1] = '\n'
	if len(f.buf) < flushAt {
		return nil
	}
	return f.Flush()
}

// Flush writes the rows that are still held.
func (f *rowFile) Flush() error {
	_, err := f.w.Write(f.buf)
	f.buf = f.buf[:0]
	return err
}

// textField returns users' text as a field.
func textField(s string) string {
	s = human.CSVText(s)
	if !strings.ContainsAny(s, ",\"\r\n") {
		return s
	}
	var quoted bytes.Buffer
	_ = csv.NewWriter(&quoted).WriteAll([][]string{{s}}) // a Buffer cannot fail
	return strings.TrimSuffix(quoted.String(), "\n")
}

// A label is text that seldom changes from row to row.
type label struct{ from, field string }

func (l *label) of(s string) string {
	if s != l.from {
		l.from, l.field = s, textField(s)
	}
	return l.field
}

// With strconv alone, writing the numbers takes a fifth of a replay's time on one core.

const zeros = 0x3030303030303030 // eight '0's

// digits returns the eight decimal digits of n, one a byte, the first in the lowest. It divides
// several parts at once, by multiplying with a reciprocal: into fours, then pairs, then digits.
func digits(n uint64) uint64 {
	v := n/10000 | n%10000<<32
	high := v * 10486 >> 20 & 0x0000007f0000007f
	v = high | (v-high*100)<<16
	high = v * 103 >> 10 & 0x000f000f000f000f
	return high | (v-high*10)<<8
}

// appendShort is appendCount for up to four digits, and small enough to be inlined.
func appendShort(buf []byte, n uint32) []byte {
	v := n/100 | n%100<<16
	tens := v * 103 >> 10 & 0x000f000f
	v = tens | (v-tens*10)<<8
	leading := bits.TrailingZeros32(v|1<<24) / 8
	return binary.LittleEndian.AppendUint32(buf, (v|zeros>>32)>>(8*leading))[:len(buf)+4-leading]
}

func appendCount(buf []byte, n int) []byte {
	switch {
	case uint(n) < 10:
		return append(buf, '0'+byte(n))
	case uint(n) >= 1e8:
		return strconv.AppendInt(buf, int64(n), 10)
	}
	v := digits(uint64(n))
	leading := bits.TrailingZeros64(v) / 8
	buf = binary.LittleEndian.AppendUint64(buf, (v|zeros)>>(8*leading))
	return buf[:len(buf)-leading]
}

// appendNumber writes v to nine decimals less trailing zeros, which is to the nanosecond
// for a time. A value that this would cut short is written to nine significant digits.
func appendNumber(buf []byte, v float64) []byte {
	const unit = 1e9
	switch {
	case v == 0:
		return append(buf, '0')
	case !(v >= 1e-5 && v < 1e6):
		return strconv.AppendFloat(buf, v, 'g', 9, 64)
	}
	n := uint64(int64(v*unit + 0.5))
	buf = appendCount(buf, int(n/unit))
	if n%unit == 0 {
		return buf
	}
	rest := digits(n % (unit / 10))
	buf = append(buf, '.', '0'+byte(n%unit/(unit/10)))
	buf = binary.LittleEndian.AppendUint64(buf, rest|zeros)
	return buf[:len(buf)-bits.LeadingZeros64(rest)/8]
}

// A recurring is a column whose number is often that of the row before.
type recurring struct {
	value float64
	field [24]byte // with its comma
	size  int
}

func (r *recurring) append(buf []byte, v float64) []byte {
	if v != r.value || r.size == 0 {
		r.value, r.size = v, len(append(appendNumber(r.field[:0], v), ','))
	}
	return append(buf, r.field[:]...)[:len(buf)+r.size]
}
