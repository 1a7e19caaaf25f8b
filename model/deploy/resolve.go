package deploy

import (
	"bytes"
	"cmp"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"os"
	"path/filepath"
	"slices"
	"strings"

	"stepcheck/model"
)

// Resolve looks up the model and the device that spec names. Spec.Config, if set, is the
// model: clear it when you change Spec.Model. The warnings name what is modelled only
// roughly, and weights that do not fit (of the kind "does not fit").
func Resolve(spec model.Spec) (model.Deployment, []model.Warning, error) {
	architecture, device, err := Find(spec)
	if err != nil {
		return model.Deployment{}, nil, err
	}
	return model.NewDeployment(architecture, device, spec)
}

// Find is the first half of Resolve, for a caller that edits the device.
func Find(spec model.Spec) (architecture model.Architecture, device model.Device, err error) {
	switch noModel, noDevice := spec.Model == "" && len(spec.Config) == 0, spec.Device == ""; {
	case noModel && noDevice:
		err = errors.New("name the model and the device, as in -m llama-3.1-8b -d h100-sxm; 'stepcheck list models' and 'list devices' have the names")
	case noModel:
		err = errors.New("name the model with --model; 'stepcheck list models' has the names")
	case noDevice:
		err = errors.New("name the device with --device; 'stepcheck list devices' has the names")
	default:
		architecture, err = findModel(spec)
		if err == nil {
			architecture, err = withDraft(architecture, spec)
		}
		if err == nil {
			device, err = FindDevice(spec.Device)
		}
	}
	return architecture, device, err
}

// FindDevice takes a catalogue name, the name that a driver prints, or the path of a YAML file.
func FindDevice(name string) (model.Device, error) {
	device, err := model.LookupDevice(name)
	switch {
	case err == nil:
		return device, nil
	case !exists(name) && !looksLikePath(name):
		return device, fmt.Errorf("%w\n'stepcheck list devices' has the names; --device also takes a YAML file", err)
	}
	data, err := readFile(name)
	if err == nil {
		device, err = model.ReadDevice(data)
	}
	if err != nil {
		return device, fmt.Errorf("device file %s: %w", name, err)
	}
	device.ID = cmp.Or(device.ID, stem(name))
	device.Name = cmp.Or(device.Name, device.ID)
	return device, nil
}

// findModel prefers a checkpoint's own config, wherever it is, to the catalogue.
func findModel(spec model.Spec) (model.Architecture, error) {
	name := spec.Model
	if len(spec.Config) > 0 {
		architecture, err := model.ReadConfig(cmp.Or(name, "the log's model"), bytes.NewReader(spec.Config), nil)
		if err != nil {
			err = fmt.Errorf("the model in the log's header: %w", err)
		}
		return architecture, err
	}
	path := configPath(name)
	if path != "" {
		return readConfig(modelName(path), path)
	}
	id := repositoryID(name)
	path = cachedConfig(id)
	if path != "" {
		return readConfig(id, path)
	}
	architecture, err := model.LookupModel(id)
	switch {
	case err == nil:
		return architecture, nil
	case exists(name):
		return architecture, fmt.Errorf("the folder %s has no config.json", name)
	case looksLikePath(name):
		return architecture, fmt.Errorf("model %s: no such file or folder; name the model with --model", name)
	}
	return architecture, fmt.Errorf("%w\n'stepcheck list models' has the names; --model also takes a config.json or its folder", err)
}

// configPath returns the config that name is or holds, or "".
func configPath(name string) string {
	for _, path := range []string{filepath.Join(name, "config.json"), name} {
		info, err := os.Stat(path)
		if err == nil && !info.IsDir() {
			return path
		}
	}
	return ""
}

func readConfig(name, path string) (architecture model.Architecture, err error) {
	var sidecar io.Reader
	beside := strings.TrimSuffix(path, ".json") + ".hf_quant_config.json"
	if filepath.Base(path) == "config.json" {
		beside = filepath.Join(filepath.Dir(path), "hf_quant_config.json")
	}
	if exists(beside) {
		sidecar, err = readFile(beside)
		if err != nil {
			return architecture, fmt.Errorf("%s: %w", beside, err)
		}
	}
	config, err := readFile(path)
	if err == nil {
		architecture, err = model.ReadConfig(name, config, sidecar)
	}
	if err != nil {
		return architecture, fmt.Errorf("model %s: %w", path, err)
	}
	return architecture, nil
}

func modelName(path string) string {
	if filepath.Base(path) != "config.json" {
		return stem(path)
	}
	absolute, err := filepath.Abs(path)
	if err == nil {
		path = absolute
	}
	id := repositoryID(path)
	if id != path {
		return id
	}
	return filepath.Base(filepath.Dir(path))
}

// readFile loads a small file, and refuses a large one: that is a checkpoint named by mistake.
func readFile(path string) (io.Reader, error) {
	const limit = 16 << 20
	var data []byte
	f, err := os.Open(path)
	if err == nil {
		defer f.Close()
		data, err = io.ReadAll(io.LimitReader(f, limit+1))
	}
	var onPath *fs.PathError
	if errors.As(err, &onPath) {
		return nil, onPath.Err
	}
	if len(data) > limit {
		return nil, fmt.Errorf("the file is over %d MiB; is it the right one?", limit>>20)
	}
	return bytes.NewReader(data), err
}

func stem(path string) string { return strings.TrimSuffix(filepath.Base(path), filepath.Ext(path)) }

func exists(path string) bool {
	_, err := os.Stat(path)
	return err == nil
}

func looksLikePath(name string) bool {
	return filepath.IsAbs(name) || strings.HasPrefix(name, ".") ||
		slices.Contains([]string{".json", ".yaml", ".yml"}, strings.ToLower(filepath.Ext(name)))
}
