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

	"github.com/samber/lo"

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
			return architecture, fmt.Errorf("the model in the log's header: %w", err)
		}
		return architecture.from(name), nil
	}
	path := configPath(name)
	if path != "" {
		return readConfig(modelName(path), path, checkpointAt(path))
	}
	id := repositoryID(name)
	path = cachedConfig(id)
	if path != "" {
		return readConfig(id, path, id)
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

func readConfig(name, path, checkpoint string) (architecture Architecture, err error) {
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
	return architecture.from(checkpoint), nil
}

// checkpointAt returns the folder of a checkpoint's config, or "" for a config that stands alone.
func checkpointAt(path string) string {
	if filepath.Base(path) != "config.json" {
		return ""
	}
	return filepath.Dir(path)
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
	revisions := lo.Compact([]string{document.HubCommit(folder, "main")})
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

// OverLog is Over for what a log says of itself, which may be the zero Spec.
// It warns of each contradiction, in which s wins. Without one, s only adds to the log, whose sizes hold.
func (s Spec) OverLog(log Spec) (Spec, []Warning) {
	var found []Warning
	for _, row := range settings {
		given, said := row.text(&s), row.text(&log)
		if given != "" && said != "" && !strings.EqualFold(given, said) && !s.agrees(row.Name, log) {
			found = append(found, Warning{Kind: "contradicts the log", Message: fmt.Sprintf("using %s %s, but the log says %s", row.Name, given, said)})
		}
	}
	if len(found) > 0 {
		log = log.WithoutSizes()
	}
	if s.Model != "" && s.Model != log.Model {
		found = append(found, missingCheckpoint(s.Model)...)
	}
	return s.over(log), found
}

// agrees reports whether two spellings of a setting mean the same.
func (s Spec) agrees(name string, log Spec) bool {
	switch name {
	case "model":
		return sameModel(s.Model, log)
	case "speculative": // it may add to what the log says
		tokens := log.SpeculativeTokens.Value
		return s.SpeculativeTokens.Or(tokens) == tokens && strings.HasSuffix(cmp.Or(log.SpeculativeMethod, s.SpeculativeMethod), s.SpeculativeMethod)
	case "device":
		return sameDevice(s.Device, log.Device)
	case "weight-bits", "kv-bits", "dtype":
		return sameWidth(s.Stated()[name], log.Stated()[name])
	}
	return false
}

// missingCheckpoint warns of a path that is not there, whose last part names a known model.
// A log's own paths are another machine's, but one that a user gives may be a slip.
func missingCheckpoint(path string) []Warning {
	if !looksLikePath(path) || exists(path) {
		return nil
	}
	found, err := findModel(Spec{Model: path})
	if err != nil {
		return nil
	}
	message := fmt.Sprintf("there is no %s; going by its name, it is taken as %s, which may be quantised otherwise", path, found.Name)
	return []Warning{{Kind: "no such checkpoint", Message: message}}
}

// The tests below take a name that cannot be looked up as no contradiction:
// that is when a user has to give the flag.

func sameModel(given string, log Spec) bool {
	a, errA := findModel(Spec{Model: given})
	b, errB := findModel(log)
	if errA != nil || errB != nil {
		return true
	}
	sizeA, _ := a.Parameters()
	sizeB, _ := b.Parameters()
	return sizeA == sizeB
}

// sameDevice takes a user's file of the logged device's family for a description of that device.
func sameDevice(given, logged string) bool {
	a, errA := FindDevice(given)
	b, errB := LookupDevice(logged)
	_, notInCatalogue := LookupDevice(given)
	return errA != nil || errB != nil || a.ID == b.ID || notInCatalogue != nil && a.Family == b.Family
}

// NameOneDevice reports whether two names, such as h100 and H100-SXM, surely stand for one device.
func NameOneDevice(a, b string) bool {
	first, errA := LookupDevice(a)
	second, errB := LookupDevice(b)
	return strings.EqualFold(a, b) || errA == nil && errB == nil && first.ID == second.ID
}

func sameWidth(given, logged string) bool {
	width := func(name string) string {
		for _, bits := range []string{"w8", "w4", "32", "16", "8", "4"} {
			if strings.Contains(strings.ToLower(name), bits) {
				return strings.TrimPrefix(bits, "w")
			}
		}
		return ""
	}
	return width(given) == "" || width(logged) == "" || width(given) == width(logged)
}
