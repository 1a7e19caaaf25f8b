// Package page writes a report as one HTML file that needs nothing else: no network,
// and no files beside it. All text is escaped. Every page of both programs is a [Page].
package page

import (
	"bytes"
	_ "embed"
	"encoding/base64"
	"html/template"
	"io"
	"runtime"
	"slices"
	"strconv"
	"unicode"

	"github.com/samber/lo"
	"golang.org/x/sync/errgroup"

	"stepcheck/report/chart"
	"stepcheck/report/table"
)

// A Page is a report. Its parts appear in this order, and empty ones are left out.
type Page struct {
	Program    string // that made the page; "stepcheck" if empty
	Title      string
	Subtitle   string
	Simulated  bool   // shows SimulatedNote before all else
	Verdict    string // the answer, in a sentence or two
	Tone       Tone
	Next       []Action // what to do about it
	Figures    []Figure
	Opening    []Plot   // plots that belong with the verdict
	Notes      []string // caveats: what was left out, sampled or estimated
	Lead       []Table  // tables that belong with the verdict
	Findings   []Finding
	NoFindings string // said in place of the findings, if there are none
	Plots      []Plot
	Tables     []Table
	Deployment []Fact
	Command    string
	Parts      []*Page // whole pages inside this one, each folded under its title; see PartLink
}

// SimulatedNote is what every report says of a log that was not measured.
const SimulatedNote = "Simulated: this was not measured on a real server, so it proves nothing about a model."

// A Tone colours the verdict.
type Tone string

// The tones. The zero Tone is neutral.
const (
	Good Tone = "good"
	Warn Tone = "warn"
	Bad  Tone = "bad"
)

// An Action is something to do, with a command that can be pasted if there is one.
type Action struct{ Text, Command string }

// A Figure is a headline number.
type Figure struct{ Label, Value, Hint string }

// A Finding is something that the reader should know.
type Finding struct {
	Kind     string
	Cost     string // such as "12.3 s"
	Message  string
	Evidence []string
	Lines    []string // places in the log
	Advice   string
	Command  string // that follows the advice
}

// A Table can be sorted by any column. Cells that begin with a number sort by it, and
// the units of human.Seconds are understood.
type Table struct {
	Title, Note string
	table.Table
	Links []string // if not empty, a relative address for each row's first cell
}

// A Fact is a named value.
type Fact struct{ Name, Value string }

// A Plot is an image with its caption.
type Plot struct {
	Name    string // of its file, less ".png"
	Caption string // how to read it; also the text for those who cannot see it
	Chart   chart.Picture

	png []byte
}

// PartLink returns the address of one of a page's Parts.
func PartLink(index int) string { return "#part-" + strconv.Itoa(index) }

// plots returns the page's own.
func (p *Page) plots() []*Plot {
	return slices.Concat(lo.ToSlicePtr(p.Opening), lo.ToSlicePtr(p.Plots))
}

// draw draws each plot that is not yet drawn, two at a time: an image in the making is the
// largest thing that a report holds.
func (p *Page) draw() error {
	var group errgroup.Group
	group.SetLimit(min(2, runtime.GOMAXPROCS(0)))
	for _, plot := range slices.Concat(p.plots(), lo.FlatMap(p.Parts, func(part *Page, _ int) []*Plot { return part.plots() })) {
		if plot.png != nil {
			continue
		}
		group.Go(func() error {
			var png bytes.Buffer
			err := chart.Plot{Chart: plot.Chart}.WritePNG(&png, "")
			plot.png = png.Bytes()
			return err
		})
	}
	return group.Wait()
}

//go:embed page.html
var layout string

//go:embed page.css
var style string

//go:embed sort.js
var script string

// Write draws the plots that are not yet drawn, and writes the page.
func (p *Page) Write(w io.Writer) error {
	err := p.draw()
	if err != nil {
		return err
	}
	t, err := template.New("page").Funcs(template.FuncMap{
		"style":     func() template.CSS { return template.CSS(style) },
		"script":    func() template.JS { return template.JS(script) },
		"simulated": func() string { return SimulatedNote },
		"source":    imageSource,
	}).Parse(layout)
	if err != nil {
		return err
	}
	return t.Execute(textWriter{w}, p)
}

// A textWriter takes a template's values, each of which comes whole, and makes their text harmless.
type textWriter struct{ w io.Writer }

func (t textWriter) Write(value []byte) (int, error) {
	if bytes.HasPrefix(value, []byte(imagePrefix)) { // nearly all of a page; a user's quote would be escaped
		return t.w.Write(value)
	}
	_, err := t.w.Write(bytes.Map(withoutControl, value))
	return len(value), err
}

const imagePrefix = `src="data:image/png;base64,`

// withoutControl replaces a character that would steer a terminal or reorder text. HTML has no escape for one.
func withoutControl(r rune) rune {
	if unicode.IsControl(r) && !unicode.IsSpace(r) || r > unicode.MaxLatin1 && unicode.Is(unicode.Bidi_Control, r) {
		return unicode.ReplacementChar
	}
	return r
}

// imageSource returns a whole attribute, since base64 needs no escaping and is long.
func imageSource(p Plot) template.HTMLAttr {
	return template.HTMLAttr(imagePrefix + base64.StdEncoding.EncodeToString(p.png) + `"`)
}
