package sweep

import (
	"encoding/csv"
	"encoding/json"
	"io"
	"os"
	"path/filepath"
	"strconv"

	"github.com/samber/lo"

	"stepcheck/cmd/internal/suite"
	"stepcheck/model"
	"stepcheck/model/human"
	"stepcheck/projector/load/record"
)

// A series is the points that differ only in their load.
type series struct {
	Server   string `json:"server"`
	Clock    int    `json:"clock_mhz,omitempty"`
	Workload string `json:"workload"`
}

func seriesOf(p Point) series { return series{p.Server.Name, int(p.Clock), p.Workload.Name} }

type jsonPoint struct {
	Name string `json:"name"`
	series
	Repeat      int                `json:"repeat"`
	Rate        float64            `json:"rate,omitempty"`
	Concurrency int                `json:"concurrency,omitempty"`
	Status      Status             `json:"status"`
	Error       string             `json:"error,omitempty"`
	Simulated   bool               `json:"simulated"`
	Steps       string             `json:"steps,omitempty"`
	Warnings    []model.Warning    `json:"warnings,omitempty"`
	Figures     map[string]float64 `json:"figures"`
}

type jsonSearch struct {
	series
	Repeat   int     `json:"repeat"`
	Finished bool    `json:"finished"`
	Met      float64 `json:"highest_rate_met,omitempty"`
	Missed   float64 `json:"lowest_rate_missed,omitempty"`
}

// MarshalJSON writes sweep.json.
func (all *Results) MarshalJSON() ([]byte, error) {
	file := struct {
		Schema      string       `json:"schema"`
		Points      []jsonPoint  `json:"points"`
		Searches    []jsonSearch `json:"searches"`
		Comparisons []comparison `json:"comparisons,omitempty"`
	}{Schema: "stepload.sweep/1", Searches: []jsonSearch{}, Comparisons: all.comparisons()}
	for _, r := range all.Rows {
		load := r.Point.Options().Workload
		point := jsonPoint{r.Point.Name(), seriesOf(r.Point), r.Point.Repeat, load.Rate, load.Concurrency, r.Status, r.Failure, r.Simulated, r.Steps, r.warnings, map[string]float64{}}
		for _, f := range r.figures {
			point.Figures[f.Key] = f.Value
		}
		file.Points = append(file.Points, point)
	}
	for _, s := range all.Searches {
		file.Searches = append(file.Searches, jsonSearch{seriesOf(s.Point), s.Point.Repeat, s.Finished, s.Bracket.Met, s.Bracket.Missed})
	}
	return json.Marshal(file)
}

func (all *Results) writeCSV(w io.Writer) error {
	figures := lo.FlatMap(all.Rows, func(r Row, _ int) []record.Figure { return r.figures })
	keys := lo.Uniq(lo.Map(figures, func(f record.Figure, _ int) string { return f.Key }))
	number := func(v float64, known bool) string {
		if !known {
			return ""
		}
		return strconv.FormatFloat(v, 'f', -1, 64)
	}
	rows := [][]string{append([]string{"point", "server", "clock_mhz", "workload", "rate", "concurrency", "status", "error", "simulated"}, keys...)}
	for _, r := range all.Rows {
		p, load := r.Point, r.Point.Options().Workload
		row := []string{
			p.Name(), p.Server.Name, number(float64(p.Clock), p.Clock != Unlocked), p.Workload.Name,
			number(load.Rate, load.Rate > 0), number(float64(load.Concurrency), load.Concurrency > 0),
			string(r.Status), human.CSVText(r.Failure), strconv.FormatBool(r.Simulated),
		}
		for _, key := range keys {
			v := r.figure(key)
			row = append(row, number(v.Value, v.Known))
		}
		rows = append(rows, row)
	}
	return csv.NewWriter(w).WriteAll(rows)
}

// writeSuite lists the step logs, for a file in dir.
func (all *Results) writeSuite(w io.Writer, dir string) error {
	var runs []suite.Run
	for _, r := range all.Rows {
		if r.Steps == "" {
			continue
		}
		run := suite.Run{Name: r.Point.Name(), Log: suite.Paths{r.Steps}}
		run.Deploy = r.Point.Server.Deployment
		run.Deploy.Model, run.Deploy.Device = seenFrom(dir, run.Deploy.Model), seenFrom(dir, run.Deploy.Device)
		runs = append(runs, run)
	}
	return suite.Write(w, runs)
}

// seenFrom returns name as a path from dir if it is a file's, and else unchanged.
func seenFrom(dir, name string) string {
	_, err := os.Stat(name)
	if err != nil || filepath.IsAbs(name) {
		return name
	}
	path, err := filepath.Abs(name)
	if err != nil {
		return name
	}
	relative, err := filepath.Rel(dir, path)
	if err == nil {
		return filepath.ToSlash(relative)
	}
	return path
}
