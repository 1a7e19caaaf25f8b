// Package report says results. Each verb returns a [Document], which is rendered as text, HTML,
// CSV or Markdown. For a replay, [New] gathers the figures and [OfReplay] makes the document.
package report

import (
	"bufio"
	"bytes"
	"cmp"
	"encoding/json"
	"io"
	"maps"
	"slices"
	"strings"

	"github.com/samber/lo"
	"github.com/tidwall/gjson"
	"golang.org/x/sync/errgroup"

	"stepcheck/model"
	"stepcheck/model/human"
	"stepcheck/report/chart"
)

// A Document is all that a verb has to say. Its parts appear in this order, and empty ones are
// left out. Text in it may come from users: each renderer makes it harmless for its own medium.
type Document struct {
	Program  string // that made it; "stepcheck" if empty
	Title    string // of the page
	Subtitle string // of the page, and of each saved plot: the model and the source
	Facts    []Fact // what the answer is about, such as the log and the deployment

	Simulated bool   // some of its input was not measured
	Verdict   string // the answer, in a sentence or two
	Tone      Tone
	Notes     []string // by importance, and never what would change the decision; see mostNotes
	Next      []Action // what to do; a terminal has it last, beside the prompt
	Figures   []Figure // headline numbers, on the page only
	Sections  []Section
	Parts     []*Document // folded under their titles, on the page only; see PartLink

	Command  string          // that made it, quoted on the page
	Data     any             // the verb's JSON value
	Warnings []model.Warning // that were printed on the way; they go into the JSON
	DataFile string          // the file for Data, such as "plan.json"
}

// mostNotes may stand under a verdict. Any others come at the end.
const mostNotes = 3

// SimulatedNote is what every report says of a log that was not measured.
const SimulatedNote = "Simulated: this was not measured on a real server, so it proves nothing about a model."

// A Tone colours the verdict. The zero Tone is neutral.
type Tone string

// The tones.
const (
	Good Tone = "good"
	Warn Tone = "warn"
	Bad  Tone = "bad"
)

// A Fact is a named value. It is left out if the value is empty.
type Fact struct{ Name, Value string }

// An Action is something to do, with a command that can be pasted if there is one.
type Action struct {
	Text    string `json:"text"`
	Command string `json:"command,omitempty"`
}

// A Figure is a headline number. It is left out if the value is missing.
type Figure struct{ Label, Value, Hint string }

// Reach says which renderers show a section or a column.
type Reach int

// The reaches, widest first.
const (
	Everywhere Reach = iota
	OnPage           // not in text; folded in Markdown
	InFile           // only in the CSV file
)

// A Section is a heading over a table, a list, facts or plots. It is left out if it has none
// of them, unless Empty says something in their place.
type Section struct {
	Title string
	Note  string // how to read it
	Reach Reach
	Most  int    // rows or items in text and Markdown; 0 for all
	File  string // the CSV file for Table, if it has one
	Empty string

	Table Table
	Items []Item
	Facts []Fact
	Plots []chart.Plot // on the page, and each in a file
}

// An Item is an entry of a list, such as a finding or a run that failed.
type Item struct {
	Label   string // its kind or name
	Aside   string // a figure beside the label, such as the time that it accounts for
	Text    string
	Details []string // in text only if the item has no Text
	Places  []string // in the log; text has the first
	Action  Action   // on the page only
}

func (s Section) isEmpty() bool {
	return len(s.Table.rows) == 0 && len(s.Items) == 0 && len(stated(s.Facts)) == 0
}

// sections returns those that a renderer of the given reach has something to show of.
func (d *Document) sections(reach Reach, withPlots bool) []Section {
	return slices.DeleteFunc(slices.Clone(d.Sections), func(s Section) bool {
		return s.Reach > reach || s.isEmpty() && s.Empty == "" && (len(s.Plots) == 0 || !withPlots)
	})
}

// notes returns those that stand under the verdict, and the rest.
func (d *Document) notes() (first, rest []string) {
	n := min(len(d.Notes), mostNotes)
	return d.Notes[:n], d.Notes[n:]
}

func stated(facts []Fact) []Fact {
	return slices.DeleteFunc(slices.Clone(facts), func(f Fact) bool { return f.Value == "" })
}

// cut returns the first most elements, or all if most is 0, and how many it left out.
func cut[T any](all []T, most int) ([]T, int) {
	if most == 0 || len(all) <= most {
		return all, 0
	}
	return all[:most], len(all) - most
}

// PageFile is the name of the page in a report's folder.
const PageFile = "report.html"

// PlotFile returns the name of a plot in a report's folder.
func PlotFile(name string) string { return "plots/" + name + ".png" }

// A CreateFunc starts the file with a slash-separated name. Closing it is the caller's job.
type CreateFunc func(name string) (io.Writer, error)

// WriteFiles writes the page, the JSON, the tables' CSV files and the plots, each to what
// create returns for its name.
func (d *Document) WriteFiles(create CreateFunc) error {
	files := map[string]func(io.Writer) error{PageFile: d.WriteHTML, d.DataFile: d.WriteJSON}
	for _, s := range d.Sections {
		files[s.File] = s.Table.WriteCSV
		for _, plot := range s.Plots {
			files[PlotFile(plot.Name)] = func(w io.Writer) error { return plot.WritePNG(w, d.source()) }
		}
	}
	delete(files, "")
	var group errgroup.Group
	// Two at a time: an image in the making is the largest thing that a report holds.
	group.SetLimit(2)
	for _, name := range slices.Backward(slices.Sorted(maps.Keys(files))) { // the page before the plots, since it takes longest
		write := files[name]
		w, err := create(name)
		if err != nil {
			return cmp.Or(group.Wait(), err)
		}
		group.Go(func() error {
			buffered := bufio.NewWriter(w)
			return cmp.Or(write(buffered), buffered.Flush())
		})
	}
	return group.Wait()
}

// source is what a plot needs to say of itself away from its page.
func (d *Document) source() string {
	words := []string{d.Subtitle, d.Title}
	if d.Simulated {
		words = append([]string{"SIMULATED"}, words...)
	}
	return strings.Join(lo.Compact(words), " · ")
}

// WriteJSON writes Data, with those of the Warnings that its key "warnings" does not yet have.
func (d *Document) WriteJSON(w io.Writer) error {
	data, err := human.JSON(d.Data)
	if err != nil {
		return err
	}
	var text bytes.Buffer
	_ = json.Indent(&text, d.withWarnings(data), "", "  ") // it has just been made
	_, err = text.WriteTo(w)
	return err
}

// withWarnings adds each as its program has them: stepload's are objects, and stepcheck's text.
func (d *Document) withWarnings(object []byte) []byte {
	if len(d.Warnings) == 0 || object[0] != '{' {
		return object
	}
	listed := gjson.GetBytes(object, "warnings")
	var all []any
	var texts []string
	for _, old := range listed.Array() {
		all, texts = append(all, json.RawMessage(old.Raw)), append(texts, cmp.Or(old.Get("message").Str, old.Str))
	}
	for _, warning := range d.Warnings {
		switch {
		case slices.ContainsFunc(texts, func(text string) bool { return strings.HasSuffix(warning.String(), text) }):
		case d.Program == "":
			all = append(all, warning.String())
		default:
			all = append(all, warning)
		}
	}
	list, _ := human.JSON(all) // it has only text
	if listed.Exists() {
		return slices.Concat(object[:listed.Index], list, object[listed.Index+len(listed.Raw):])
	}
	return slices.Concat(bytes.TrimSuffix(object, []byte("}\n")), []byte(`,"warnings":`), list, []byte("}\n"))
}
