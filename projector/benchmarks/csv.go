package benchmarks

import (
	"cmp"
	"errors"
	"fmt"
	"io"
	"math"
	"path/filepath"
	"regexp"
	"slices"
	"strconv"
	"strings"

	"github.com/samber/lo"

	"stepcheck/model"
	"stepcheck/model/document"
	"stepcheck/parse/table"
	"stepcheck/projector/load"
)

var figureColumns = []string{"tpot_ms", "ttft_ms", "output_tok_s"}

// otherNames has the columns that give a setting, where its own name is not the only one.
// The first that has a value counts.
var otherNames = map[string][]string{
	"model": {"config", "model", "model_id"}, "weight-bits": {"weights_dtype", "weight-bits"}, "kv-bits": {"kv_dtype", "kv-bits"},
	"tp": {"decode_tp", "tp"}, "dp": {"decode_dp", "dp"}, "replicas": {"decode_replicas", "replicas"},
}

// A row reads the cells of a table's current row by name, and keeps the first fault.
type row struct {
	table.Entry
	columns map[string]int // of every name that has been asked for; -1 if the table lacks it
	err     error
}

func newRow() *row { return &row{columns: map[string]int{}} }

func (f *file) readCSV(source *table.File) ([]Result, error) {
	rows, err := source.Table(figureColumns, f.numberFormat, f.warnf)
	if err != nil {
		return nil, fmt.Errorf("%w; results are a CSV with tpot_ms, ttft_ms or output_tok_s, or the JSON of vllm bench serve or stepload", err)
	}
	var results []Result
	cells := newRow()
	for err = rows.Next(); err == nil; err = rows.Next() {
		cells.Entry, _ = rows.Entry() // a row always has one
		results = append(results, cells.result(model.Position{File: f.path, Line: rows.Line()}))
		err := cmp.Or(cells.err, checkCount(results))
		if err != nil {
			return nil, fmt.Errorf("line %d: %w", rows.Line(), err)
		}
	}
	if !errors.Is(err, io.EOF) {
		return nil, fmt.Errorf("line %d: %w", rows.Line(), err)
	}
	cells.warnOfUnused(f.warnf)
	return results, nil
}

func (c *row) result(source model.Position) Result {
	r := Result{
		Source:   source,
		Measured: Figures{TPOT: c.figure("tpot_ms"), TTFT: c.figure("ttft_ms"), Throughput: c.figure("output_tok_s")},
		OneBatch: c.choice("kind", "serving", "step") == "step", MedianTTFT: c.choice("ttft_stat", "mean", "median") == "median",
		MedianTPOT: c.choice("tpot_stat", "mean", "median") == "median", Labels: c.labels(), Settings: c.settings(),
	}
	r.Settings = r.Settings.RelativeTo(filepath.Dir(source.File))
	shortest := cmp.Or(c.number("range_ratio"), 1)
	if shortest > 1 {
		c.fail("range_ratio", errors.New("it is the shortest length's share of the longest, so at most 1"))
	}
	r.Load = load.Options{
		PromptTokens: c.length("isl", shortest), OutputTokens: c.length("osl", shortest),
		Concurrency: c.count("concurrency"), Requests: c.count("requests"), Rate: c.number("rate"),
	}
	r.meanOutput = cmp.Or(c.number("mean_out"), c.number("osl")*(1+shortest)/2)
	r.OneBatch = r.OneBatch || c.text("arrival") == "step"
	if r.Load.Rate > 0 {
		r.Load.Burstiness = c.number("burstiness")
	}
	r.sample = c.sample(shortest == 1)
	c.takeTrace(&r)
	r.Settings.BlocksOverride = cmp.Or(r.Settings.BlocksOverride, c.count("logged_kv_tokens")/cmp.Or(r.Settings.BlockSize, 16))
	return r
}

// textLengths matches the data sets of real text, and a distribution like theirs.
var textLengths = regexp.MustCompile(`(?i)^(exp|share.?gpt|lmsys|wildchat)`)

func (c *row) sample(fixed bool) sample {
	s := sample{
		meanPrompt: c.number("mean_in"), meanOutput: c.number("mean_out"),
		tail: textLengths.MatchString(c.text("lengths")), exactRate: c.number("rate") > 0,
	}
	if s.tail {
		middle := (1 + cmp.Or(c.number("range_ratio"), 1)) / 2
		s.meanPrompt, s.meanOutput = cmp.Or(s.meanPrompt, c.number("isl")*middle), cmp.Or(s.meanOutput, c.number("osl")*middle)
	} else if fixed && c.count("isl") > 0 {
		s.cached = max(0, int(s.meanPrompt)-c.count("isl"))
	}
	return s
}

// takeTrace takes the requests from the file that the row names, or that it says are in a folder.
func (c *row) takeTrace(r *Result) {
	path := c.text("trace")
	_, folder, see := strings.Cut(c.text("lengths"), "; see ")
	if path == "" && see && strings.HasSuffix(folder, "/") {
		path, r.Load.Rate, r.Load.Burstiness = folder+c.text("source")+"-"+c.text("source_id")+".jsonl", 0, 0
	}
	if path == "" {
		return
	}
	if !filepath.IsAbs(path) {
		path = filepath.Join(filepath.Dir(r.Source.File), path)
	}
	r.Load.Trace, r.Load.PromptTokens, r.Load.OutputTokens = path, load.Length{}, load.Length{}
}

func (c *row) labels() map[string]string {
	labels := map[string]string{}
	for i, name := range c.Keys {
		labels[labelName(name)] = c.Text(i)
	}
	labels["model"] = cmp.Or(labels["model"], labels["model_id"], labels["config"])
	return labels
}

func labelName(column string) string {
	return strings.NewReplacer(" ", "_", "-", "_").Replace(strings.ToLower(strings.TrimSpace(column)))
}

func (c *row) settings() (s model.Spec) {
	for _, key := range model.SettingNames() {
		names := lo.Filter(lo.ValueOr(otherNames, key, []string{key}), func(name string, _ int) bool { return c.text(name) != "" })
		if len(names) == 0 {
			continue
		}
		c.fail(names[0], s.Set(key, c.setting(key, names[0])))
	}
	if max(c.count("ep"), c.count("decode_ep")) > 1 {
		s.ExpertParallel = model.Some(true)
	}
	return s
}

// setting returns a cell as the setting's flag would have it.
func (c *row) setting(key, name string) string {
	setting, _ := model.LookupSetting(key)
	switch setting.Kind {
	case model.Count:
		return strconv.Itoa(c.count(name))
	case model.Share:
		return strconv.FormatFloat(c.number(name), 'f', -1, 64)
	}
	return c.text(name)
}

func (c *row) fail(name string, err error) {
	if err != nil && c.err == nil {
		c.err = fmt.Errorf("%s: %w", name, err)
	}
}

func (c *row) column(name string) int {
	_, asked := c.columns[name]
	if !asked {
		at, err := c.Find(name)
		c.columns[name], c.err = at, cmp.Or(c.err, err)
	}
	return c.columns[name]
}

func (c *row) text(name string) string { return c.Text(c.column(name)) }

// choice returns the cell, which must be empty or one of the choices.
func (c *row) choice(name string, choices ...string) string {
	text := strings.ToLower(c.text(name))
	if text != "" && !slices.Contains(choices, text) {
		c.fail(name, document.Unknown("value", text, choices))
	}
	return text
}

// number returns 0 for an empty cell.
func (c *row) number(name string) float64 {
	if c.text(name) == "" {
		return 0
	}
	v, err := c.Float(c.column(name))
	c.err = cmp.Or(c.err, err)
	if v < 0 {
		c.fail(name, errors.New("it cannot be negative"))
	}
	return v
}

func (c *row) count(name string) int {
	if c.text(name) == "" {
		return 0
	}
	n, err := c.Count(c.column(name), 0, math.MaxInt32)
	c.err = cmp.Or(c.err, err)
	return n
}

func (c *row) figure(name string) model.Optional[float64] { return positive(c.number(name)) }

// length returns lengths that are uniform from a share of the cell's number up to it.
func (c *row) length(name string, shortest float64) load.Length {
	n := c.count(name)
	if n == 0 {
		return load.Length{}
	}
	length, err := load.ParseLength(fmt.Sprintf("%d-%d", max(1, int(float64(n)*shortest)), n))
	c.fail(name, err)
	return length
}
