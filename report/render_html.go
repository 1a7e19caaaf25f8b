package report

import (
	"bytes"
	_ "embed"
	"html/template"
	"io"
	"slices"
	"strconv"
	"unicode"

	"github.com/samber/lo"

	"stepcheck/model/human"
	"stepcheck/report/chart"
)

//go:embed page.html
var layout string

//go:embed page.css
var style string

//go:embed page.js
var script string

// PartLink returns the address of one of a document's Parts.
func PartLink(index int) string { return "#part-" + strconv.Itoa(index) }

// WriteHTML writes the document as one page that needs nothing else: no network, and no
// files beside it.
func (d *Document) WriteHTML(w io.Writer) error {
	tips := d.tipsPerPlot()
	t, err := template.New("page").Funcs(template.FuncMap{
		"style":      func() template.CSS { return template.CSS(style) },
		"script":     func() template.JS { return template.JS(script) },
		"simulated":  func() string { return SimulatedNote },
		"stated":     stated,
		"empty":      func(s Section) bool { return s.isEmpty() && len(s.Plots) == 0 },
		"sections":   func(d *Document) []Section { return d.sections(OnPage, true) },
		"grid":       func(t Table) grid { return t.grid(OnPage, 0) },
		"firstNotes": func(d *Document) []string { first, _ := d.notes(); return first },
		"otherNotes": func(d *Document) []string { _, rest := d.notes(); return rest },
		"figures":    knownFigures,
		"picture":    func(p chart.Plot) template.HTML { return template.HTML(p.SVG(tips)) },
	}).Parse(layout)
	if err != nil {
		return err
	}
	return t.Execute(textWriter{w}, d)
}

func knownFigures(figures []Figure) []Figure {
	return slices.DeleteFunc(slices.Clone(figures), func(f Figure) bool { return f.Value == "" || f.Value == human.Missing })
}

// tipsPerPlot shares out the tips that keep a page within a few megabytes.
func (d *Document) tipsPerPlot() int {
	const inAll, fewest, most = 8000, 12, 600
	plots := 1
	for _, part := range append([]*Document{d}, d.Parts...) {
		plots += lo.SumBy(part.Sections, func(s Section) int { return len(s.Plots) })
	}
	return min(max(inAll/plots, fewest), most)
}

// A textWriter takes a template's values, each of which comes whole, and makes their text harmless.
type textWriter struct{ w io.Writer }

func (t textWriter) Write(value []byte) (int, error) {
	if bytes.HasPrefix(value, []byte("<svg")) { // nearly all of a page, and harmless already; a user's < would be escaped
		return t.w.Write(value)
	}
	_, err := t.w.Write(bytes.Map(withoutControl, value))
	return len(value), err
}

// withoutControl replaces a character that would steer a terminal or reorder text. HTML has no escape for one.
func withoutControl(r rune) rune {
	if unicode.IsControl(r) && !unicode.IsSpace(r) || r > unicode.MaxLatin1 && unicode.Is(unicode.Bidi_Control, r) {
		return unicode.ReplacementChar
	}
	return r
}
