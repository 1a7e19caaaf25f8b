package model

import (
	"bytes"
	"cmp"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"os"
	"path/filepath"
	"regexp"
	"slices"
	"strings"

	"stepcheck/model/document"
)

// Resolve looks up the model and the device that spec names. Spec.Config, if set, is the
// model: clear it when you change Spec.Model. The warnings name what is modelled only
// roughly, and weights that do not fit (of the kind "does not fit").
func Resolve(spec Spec) (Deployment, []Warning, error) {
	architecture, device, err := spec.Lookup()
	if err != nil {
		return Deployment{}, nil, err
	}
	return NewDeployment(architecture, device, spec)
}

// Lookup is the first half of Resolve, for a caller that edits the device.
func (s Spec) Lookup() (architecture Architecture, device Device, err error) {
	switch noModel, noDevice := s.Model == "" && len(s.Config) == 0, s.Device == ""; {
	case noModel && noDevice:
		err = errors.New("name the model and the device, as in -m llama-3.1-8b -d h100-sxm; 'stepcheck list models' and 'list devices' have the names")
	case noModel:
		err = errors.New("name the model with --model; 'stepcheck list models' has the names")
	case noDevice:
		err = errors.New("name the device with --device; 'stepcheck list devices' has the names")
	default:
		architecture, err = findModel(s)
		if err == nil {
			architecture, err = withDraft(architecture, s)
		}
		if err == nil {
			device, err = FindDevice(s.Device)
		}
	}
	return architecture, device, err
}

// FindDevice takes a catalogue name, the name that a driver prints, or the path of a YAML file.
func FindDevice(name string) (Device, error) {
	device, err := LookupDevice(name)
	switch {
	case err == nil:
		return device, nil
	case !exists(name) && !looksLikePath(name):
		return device, fmt.Errorf("%w\n'stepcheck list devices' has the names; --device also takes a YAML file", err)
	}
	data, err := readFile(name)
	if err == nil {
		device, err = ReadDevice(data)
	}
	if err != nil {
		return device, fmt.Errorf("device file %s: %w", name, err)
	}
	device.ID = cmp.Or(device.ID, stem(name))
	device.Name = cmp.Or(device.Name, device.ID)
	return device, nil
}

// findModel prefers a checkpoint's own config, wherever it is, to the catalogue.
func findModel(spec Spec) (Architecture, error) {
	name := spec.Model
	if len(spec.Config) > 0 {
		architecture, err := ReadConfig(cmp.Or(name, "the log's model"), bytes.NewReader(spec.Config), nil)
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
	architecture, err := LookupModel(id)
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

func readConfig(name, path string) (architecture Architecture, err error) {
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
		architecture, err = ReadConfig(name, config, sidecar)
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
	var data []byte
	f, err := os.Open(path)
	if err == nil {
		defer f.Close()
		data, err = io.ReadAll(io.LimitReader(f, maxConfigBytes+1))
	}
	var onPath *fs.PathError
	if errors.As(err, &onPath) {
		return nil, onPath.Err
	}
	if len(data) > maxConfigBytes {
		return nil, fmt.Errorf("the file is over %d MiB; is it the right one?", maxConfigBytes>>20)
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

// withDraft adds the draft's own config to a model. A draft that is not on this machine is left to
// NewDeployment, which knows the usual shape of an EAGLE head.
func withDraft(architecture Architecture, spec Spec) (Architecture, error) {
	name := spec.DraftModel
	method := spec.SpeculativeMethod
	unused := strings.HasPrefix(method, "ngram") || method == "suffix" || strings.HasSuffix(method, "mtp")
	if spec.SpeculativeTokens.Value == 0 || name == "" || name == spec.Model || unused || configPath(name) == "" && cachedConfig(repositoryID(name)) == "" {
		return architecture, nil
	}
	draft, err := findModel(Spec{Model: name})
	if err != nil {
		return architecture, fmt.Errorf("the draft: %w", err)
	}
	return architecture.WithDraft(draft), nil
}

var (
	cacheFolder = regexp.MustCompile(`models--([^/\\]+?)--([^/\\]+)`)
	repository  = regexp.MustCompile(`^\w[\w.-]*/\w[\w.-]*$`)
)

// repositoryID turns a path in some machine's Hugging Face cache into "org/name",
// and returns any other name less its trailing slash.
func repositoryID(name string) string {
	part := cacheFolder.FindStringSubmatch(name)
	if part != nil {
		return part[1] + "/" + part[2]
	}
	return strings.TrimSuffix(name, "/")
}

// cachedConfig returns the path of a repository's config in the local Hugging Face cache, or "".
func cachedConfig(id string) string {
	if !repository.MatchString(id) {
		return ""
	}
	folder := document.HubFolder(id)
	var revisions []string
	main := document.HubCommit(folder, "main")
	if main != "" {
		revisions = append(revisions, main)
	}
	snapshots, _ := os.ReadDir(filepath.Join(folder, "snapshots")) // none if it is not cached
	for _, snapshot := range snapshots {
		revisions = append(revisions, snapshot.Name())
	}
	for _, revision := range revisions {
		path := filepath.Join(folder, "snapshots", revision, "config.json")
		if exists(path) {
			return path
		}
	}
	return ""
}
