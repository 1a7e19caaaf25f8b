package table_test

import (
	"context"
	"errors"
	"fmt"
	"io"
	"log"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"golang.org/x/text/language"
	"golang.org/x/text/message"
	"golang.org/x/text/number"
	"pgregory.net/rapid"

	_ "stepcheck/testdata/need" // for a fixed seed

	"stepcheck/parse/table"
)

// readAll lists the rows of a table with a count n and a number x, as "line:n,x" or as their error.
func readAll(text string) string { return readAs("", text) }

type sample struct {
	n int
	x float64
}

var columns = table.Columns[sample]{
	{Name: "n", Need: true, Read: func(s *sample, c table.Cell) { s.n = c.Count() }},
	{Name: "x_ms", Need: true, Read: func(s *sample, c table.Cell) { s.x = c.Float() }},
}

func readAs(numberFormat, text string) string { return readNamed("", numberFormat, text) }

func readNamed(name, numberFormat, text string) string {
	file, err := table.NewFile(strings.NewReader(text), name)
	if err != nil {
		return err.Error()
	}
	t, err := file.Rows(table.Options{Header: columns.Names(), NumberFormat: numberFormat})
	if err != nil {
		return err.Error()
	}
	var rows []string
	for err = t.Next(); !errors.Is(err, io.EOF); err = t.Next() {
		var s sample
		if err == nil {
			err = columns.Read(t.Row(), &s)
		}
		switch {
		case err != nil:
			rows = append(rows, fmt.Sprintf("line %d: %v", t.Line(), err))
		case t.Row().OpenEnd:
			rows = append(rows, fmt.Sprintf("%d:%d,%g?", t.Line(), s.n, s.x))
		default:
			rows = append(rows, fmt.Sprintf("%d:%d,%g", t.Line(), s.n, s.x))
		}
		if err != nil && !errors.As(err, new(table.RowError)) {
			break
		}
	}
	return strings.Join(rows, " ")
}

func TestJSONAndYAMLAreTablesToo(t *testing.T) {
	for _, c := range [][3]string{
		{"t", `{"n": 1, "X ms": 2.5}` + "\n" + `{"x_ms": "4", "n": 3.0}`, "1:1,2.5 2:3,4"},
		{"t", `[{"n": 1, "x_ms": 2, "rate": -Infinity, "all": [NaN], "NaN \" NaN": "Infinity"}]`, "1:1,2"},
		{"t", `{"n": 1, "x_ms": NaN} {"n": 1, "x_ms": Infinity}`, `line 1: x_ms is empty line 1: x_ms: "Infinity" is not a number`},
		{"t.yaml", "- n: 010\n  x_ms: 2.5\n- {n: 3, x_ms: 4, more: [1]}\n", "1:10,2.5 3:3,4"},
		{"t.yml", "n: 1\nx_ms: 2\n", "1:1,2"},
		{"t.yml", "- 1\n", "line 1: expected keys and values, each key once"},
	} {
		if got := readNamed(c[0], "", c[1]); got != c[2] {
			t.Errorf("%q gives %s, want %s", c[1], got, c[2])
		}
	}
}

func TestAsPeopleSaveThem(t *testing.T) {
	const clean = "2:1200,1.5 3:7,1234.25"
	for _, c := range []struct{ text, want string }{
		{"n,x_ms\n1200,1.5\n7,1234.25\n", clean},
		{"\ufeffN; X (ms) \r\n1.200;1,5\r\n7;1.234,25\r\n", clean},
		{"n\tx_ms\r1200\t1,5\r7\t1\u00a0234,25\r", clean},
		{"\"n\", \"x_ms\",,\n\"1,200\", \"1.5\",,\n7.0,\"1,234.25\",,\n", clean},
		{"x_ms|other|n\n1.5||1.2e3\n1'234.25||7\n", clean},
		{"\xff\xfen\x00,\x00x\x00m\x00s\x00\n\x001\x00,\x002\x00\n\x00", "2:1,2"},
		{"sep=;\nRun 7, \"fast\n\nn;x_ms\n;\n\n1;2\nn;x_ms\n3;4\n", "7:1,2 9:3,4"},
		{"n,x_ms\n１２,３．５\n", "2:12,3.5"},
		{"n;x_ms\n1 200;1,5\n7;1 234,25\n", clean},
		{"n,x_ms\n1.200,\"1,5\"\n7,\"1.234,25\"\n", clean},
		{"n,x_ms\n\"1,23,456\",0750\n", "2:123456,750"},
		{"n;x_ms\n1.200;3\n7;2,5\n", "2:1200,3 3:7,2.5"},
		{"n;x_ms\n1;1.234\n1;2,5\n", "2:1,1234 3:1,2.5"},
		{"n;x_ms\n1;1.234\n1;2.5\n", "2:1,1.234 3:1,2.5"},
		{"n,x_ms\n1.000,2.5\n", "2:1,2.5"},
		{"n,x_ms\n1,204.237\n\"8,000\",1\n", "2:1,204.237 3:8000,1"},
		{"n;x_ms\n1;17,111\n", "2:1,17.111"},
		{"n\tx_ms\tv\n1\t17,111\t\n1\t0,125\t\n", "2:1,17.111 3:1,0.125"},
		{"n,x_ms\n1,2.5\n1,\"17,111\"\n", "2:1,2.5 3:1,17111"},

		{"n,x_ms\n1,2", "2:1,2?"},
		{"n,x_ms\n1,25\n1,\"3\"", "2:1,25 3:1,3"},
	} {
		if got := readAll(c.text); got != c.want {
			t.Errorf("%q gives %s, want %s", c.text, got, c.want)
		}
	}
}

func TestFaultsNameTheirCause(t *testing.T) {
	for _, c := range []struct{ text, want string }{
		{"\n\n", "the file is empty"},
		{"a,b\n1,2\n", `no header names any of the columns n, x_ms; the file starts with "a,b"`},
		{"n,x_m\n1,2\n", `none of ["n" "x_m"] is x_ms`},
		{"n,x_ms,X_MS\n1,2,3\n", `two columns are named "x_ms"`},
		{"n,x_ms\n1,2,5\n3,4\n", "line 2: the row has 3 cells and the header 2; a number or a list that holds the separator needs quotes 3:3,4"},
		{"n,x_ms\n1\n", `line 2: the row "1" has 1 of the header's 2 cells`},
		{"n,x_ms\n1,\n", "line 2: x_ms is empty"},
		{"n,x_ms\n1.5,2\n", `n: "1.5" is not a whole number`},
		{"n,x_ms\n1,NaN\n", `"NaN" is not a number`},
		{"n,x_ms\n1,1.2.3\n", `"1.2.3" is not a number`},
		{"n,x_ms\n1,\"1,234\"\n", `"1,234" is ambiguous`},
		{"n;x_ms\n1;1.234\n", "--number-format"},
		{"n,x_ms\n1.000,10\n", `"1.000" is ambiguous`},
		{"n,x_ms\n512.125,6\n", `"512.125" is ambiguous`},
		{"n;x_ms\n512.125;6\n", `"512.125" is ambiguous`},
		{"n,x_ms\n512.125,6.5\n", `"512.125" is not a whole number`},
		{"n;x_ms\n512,125;6,5\n", `"512,125" is not a whole number`},
		{"n,x_ms\n1,1/2\n", `"1/2" is not a number`},
		{"n,x_ms\n1,1 5\n", `"1 5" is not a number`},
		{"n,x_ms\n0x10,1\n", `"0x10" is not a number`},
		{"case,n,x_ms\nmean,1,2\nmax,3,4\n", "line 2: the row is labelled as a total or a mean; if it is a row like the others, change its label 3:3,4"},
		{"\x00\x01", "not text"},
		{"n;x_ms\n2.000;1\n", `"2.000" is ambiguous`},
		{"n\tx_ms\n1\t1.234\n1\t2,5\n", `line 3: "2,5" has ',' for its decimal mark, and the table '.'`},
		{"n,x_ms\n1,\"2\n3,4\n5,6\n", "line 2: a quote opens and does not close"},
	} {
		if got := readAll(c.text); !strings.Contains(got, c.want) {
			t.Errorf("%q gives %s, want %s", c.text, got, c.want)
		}
	}
}

func TestAStatedFormatDecides(t *testing.T) {
	for format, want := range map[string]string{
		"1,234.5": "2:1,1.25", "1234.5": "2:1,1.25", "1.234,5": "2:1000,1250",
		"1 234,5": `"1.000" has '.' for its decimal mark`, "1.234.5": "write 1234.5 as the table would",
	} {
		if got := readAs(format, "n;x_ms\n1.000;1.250\n"); !strings.Contains(got, want) {
			t.Errorf("%s gives %s, want %s", format, got, want)
		}
	}
}

// Tables are written as spreadsheets of many locales format them, by x/text's locale data.
func TestEveryLocaleIsReadOrRefused(t *testing.T) {
	locales := [][2]string{{"en", ","}, {"en", "\t"}, {"en-IN", ","}, {"de", ";"}, {"fr", ";"}, {"fr", "\t"}, {"de-CH", ";"}, {"pt-BR", ";"}, {"ru", ","}}
	rapid.Check(t, func(r *rapid.T) {
		locale := rapid.SampledFrom(locales).Draw(r, "locale")
		printer, text := message.NewPrinter(language.MustParse(locale[0])), "n"+locale[1]+"x_ms\n"
		var want []string
		for line := range rapid.IntRange(1, 4).Draw(r, "rows") {
			n, x := rapid.IntRange(0, 2e6).Draw(r, "n"), float64(rapid.IntRange(0, 2e7).Draw(r, "x"))/8
			text += printer.Sprintf("\"%d\"%s\"%v\"\n", n, locale[1], number.Decimal(x))
			want = append(want, fmt.Sprintf("%d:%d,%g", line+2, n, x))
		}
		if got := readAll(text); got != strings.Join(want, " ") && !strings.Contains(got, "--number-format") {
			r.Fatalf("%q gives %s", text, got)
		}
	})
}

func FuzzTable(f *testing.F) {
	f.Add(`{"n": 1, "x_ms": NaN}`)
	f.Add("Title\nn;x_ms\n1.200;1,5\n\"7\";1.234,25")
	f.Fuzz(func(t *testing.T, text string) {
		text = "n,x_ms\n" + strings.ReplaceAll(text, "\r", "")
		if unix, windows := readAll(text), readAll(strings.ReplaceAll(text, "\n", "\r\n")); unix != windows {
			t.Errorf("%q gives %s, but with CRLF %s", text, unix, windows)
		}
	})
}

func Example() {
	rows, err := table.NewCSV(strings.NewReader("Run 7\n\nTokens;Latency (ms)\n512;31,5\n"), table.Options{Header: []string{"tokens"}})
	if err == nil {
		err = rows.Each(func(row *table.Row) error {
			fmt.Println(row.Cell("latency_ms").Float())
			return row.Err()
		})
	}
	if err != nil {
		log.Fatal(err)
	}
	// Output: 31.5
}

func TestAnInterruptEndsTheReading(t *testing.T) {
	path := filepath.Join(t.TempDir(), "large")
	if err := os.WriteFile(path, make([]byte, 1<<20), 0o600); err != nil {
		t.Fatal(err)
	}
	ctx, interrupt := context.WithCancel(t.Context())
	defer interrupt()
	file, err := table.Open(ctx, path)
	if err != nil {
		t.Fatal(err)
	}
	defer file.Close()
	interrupt()
	if n, err := io.Copy(io.Discard, file); !errors.Is(err, context.Canceled) {
		t.Errorf("read %d bytes, and got %v", n, err)
	}
}
