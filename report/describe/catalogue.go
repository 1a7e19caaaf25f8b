package describe

import (
	"fmt"
	"strings"

	"stepcheck/model"
	"stepcheck/model/human"
	"stepcheck/parse"
	"stepcheck/report"
)

func listing(key string, values any, section report.Section) *report.Document {
	return &report.Document{Sections: []report.Section{section}, Data: map[string]any{"schema": "stepcheck.list/1", key: values}}
}

// Models lists the model catalogue.
func Models() *report.Document {
	type entry struct {
		Name       string              `json:"name"`
		Parameters int64               `json:"parameters"`
		Active     int64               `json:"active_parameters"`
		MaxLength  model.Optional[int] `json:"max_model_len"`
		Layers     []string            `json:"layers"`
	}
	var entries []entry
	for _, m := range model.Models() {
		e := entry{Name: m.Name, MaxLength: model.Optional[int]{Value: m.MaxLength(), Known: m.MaxLength() > 0}, Layers: m.Layers()}
		e.Parameters, e.Active = m.Parameters()
		entries = append(entries, e)
	}
	billions := func(n float64) string { return fmt.Sprintf("%.1f B", n/1e9) }
	return listing("models", entries, report.Section{Table: report.NewTable(entries,
		report.Text("", "name", func(e entry) string { return e.Name }),
		report.Number("", "parameters", billions, func(e entry) int64 { return e.Parameters }),
		report.Number("", "active", billions, func(e entry) int64 { return e.Active }),
		report.Number("", "context", human.Whole, func(e entry) model.Optional[int] { return e.MaxLength }),
	)})
}

// Devices lists the device catalogue.
func Devices() *report.Document {
	figure := func(name string, of func(model.Device) float64) report.Column[model.Device] {
		return report.Number("", name, human.Whole, func(d model.Device) model.Optional[float64] {
			return model.Optional[float64]{Value: of(d), Known: of(d) > 0}
		})
	}
	return listing("devices", model.Devices(), report.Section{Table: report.NewTable(model.Devices(),
		report.Text("", "name", func(d model.Device) string { return d.ID }),
		report.Text("", "family", func(d model.Device) string { return d.Family }),
		figure("bf16 TFLOPS", func(d model.Device) float64 { return d.BF16TFLOPS }),
		figure("fp8", func(d model.Device) float64 { return d.FP8TFLOPS }),
		figure("fp4", func(d model.Device) float64 { return d.FP4TFLOPS }),
		figure("GiB", func(d model.Device) float64 { return d.MemoryGB }),
		figure("GB/s", func(d model.Device) float64 { return d.BandwidthGBs }),
		report.Text("", "link", func(d model.Device) string { return d.Link }),
		figure("link GB/s", func(d model.Device) float64 { return d.LinkGBs }),
	)})
}

// Formats lists the log formats.
func Formats() *report.Document {
	var items []report.Item
	for _, f := range parse.Formats() {
		text := fmt.Sprintf("%s (detail: %s; clocks: %s)", f.Description, f.Detail, strings.Join(f.Clocks, ", "))
		items = append(items, report.Item{Label: f.Name, Text: text})
	}
	return listing("formats", parse.Formats(), report.Section{Items: items})
}
