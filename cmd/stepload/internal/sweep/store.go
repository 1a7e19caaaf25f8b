package sweep

import (
	"crypto/sha256"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"maps"
	"os"
	"path/filepath"
	"slices"
	"strings"

	"github.com/samber/lo"
	"go.yaml.in/yaml/v3"

	"stepcheck/cmd/internal/outdir"
	"stepcheck/cmd/stepload/internal/sweep/plan"
	"stepcheck/model/document"
	"stepcheck/projector/load/metrics"
)

// A folder is a place under the sweep's output.
type folder struct {
	path  string // absolute, since a sweep works in its plan's folder
	shown string // as the user named it
}

func (f folder) join(names ...string) folder {
	rest := filepath.Join(names...)
	return folder{filepath.Join(f.path, rest), filepath.Join(f.shown, rest)}
}

const (
	markerFile  = "point.json"
	pointSchema = "stepload.point/1"
)

// A marker is written last into a point's folder, and marks the point as finished.
type marker struct {
	Schema string `json:"schema"`
	Steps  string `json:"steps,omitempty"` // the name of its step log
	// Settings has a short digest of each setting that shaped the measurement. The
	// settings themselves may hold secrets.
	Settings map[string]string `json:"settings"`
}

func settingsOf(p plan.Point) (map[string]string, error) {
	run := p.Options()
	run.Label, run.Figures = "", metrics.Options{} // these can be changed after the fact
	var values map[string]any
	text, err := yaml.Marshal(run)
	if err == nil {
		err = yaml.Unmarshal(text, &values)
	}
	if err != nil {
		return nil, err
	}
	if p.Server.Started() {
		values["command"] = p.Server.Command
	}
	if len(p.Server.GPUs) > 0 {
		values["gpus"] = p.Server.GPUs
	}
	for name, value := range p.Server.Env {
		values["env "+name] = value
	}
	settings := map[string]string{}
	for key, value := range values {
		sum := sha256.Sum256(fmt.Appendf(nil, "%v", value))
		settings[key] = fmt.Sprintf("%x", sum[:3])
	}
	return settings, nil
}

func writeMarker(dir folder, p plan.Point, steps string) error {
	settings, err := settingsOf(p)
	if err != nil {
		return err
	}
	return outdir.WriteFile(dir.join(markerFile).path, func(w io.Writer) error {
		return json.NewEncoder(w).Encode(marker{pointSchema, steps, settings})
	})
}

// readMarker returns nil for a point that is not finished. It is an error if the point
// was measured with other settings: its figures must neither pass as p's nor be overwritten.
func readMarker(dir folder, p plan.Point) (*marker, error) {
	file := dir.join(markerFile)
	data, err := os.ReadFile(file.path)
	if errors.Is(err, fs.ErrNotExist) {
		return nil, nil
	}
	var r marker
	if err == nil {
		err = json.Unmarshal(data, &r)
	}
	if err == nil || r.Schema != "" {
		err = errors.Join(document.CheckSchema(r.Schema, pointSchema), err)
	}
	if err != nil {
		return nil, fmt.Errorf("%s: %w", file.shown, err)
	}
	settings, err := settingsOf(p)
	changed := differingKeys(r.Settings, settings)
	if err == nil && len(changed) > 0 {
		return nil, fmt.Errorf("%s was measured with another %s; name another --out, give the server or workload a new name, or delete that folder",
			dir.shown, strings.Join(changed, " and "))
	}
	return &r, err
}

func differingKeys(a, b map[string]string) []string {
	return lo.Filter(slices.Sorted(maps.Keys(lo.Assign(a, b))), func(key string, _ int) bool { return a[key] != b[key] })
}
