package model

import (
	"bytes"
	"cmp"
	"errors"
	"fmt"
	"io"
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
	device, err = document.ReadFile("device file", name, ReadDevice)
	device.ID = cmp.Or(device.ID, stem(name))
	device.Name = cmp.Or(device.Name, device.ID)
	return device, err
}

// A readModel is the model that a Spec had when its config was read.
type readModel struct {
	name, config string
	Architecture
}

// WithModelRead returns s with its model's config read, for a caller that resolves many copies of it: telling
// which layers are quantised takes milliseconds. A fault is left to [Resolve].
func (s Spec) WithModelRead() Spec {
	architecture, err := findModel(s)
	if err == nil {
		s.read = &readModel{s.Model, string(s.Config), architecture}
	}
	return s
}

// findModel prefers a checkpoint's own config, wherever it is, to the catalogue.
func findModel(spec Spec) (Architecture, error) {
	name, read := spec.Model, spec.read
	switch {
	case read != nil && read.name == name && read.config == string(spec.Config):
		return read.Architecture, nil
	case len(spec.Config) > 0:
		architecture, err := ReadConfig(cmp.Or(name, "the log's model"), bytes.NewReader(spec.Config), nil)
		if err != nil {
			return architecture, fmt.Errorf("the model in the log's header: %w", err)
		}
		return architecture.from(name), nil
	}
	path, id := configPath(name), repositoryID(name)
	switch {
	case filepath.Base(path) == "config.json":
		return readConfig(folderName(path), path, filepath.Dir(path))
	case path != "": // it stands alone, without its checkpoint
		return readConfig(stem(path), path, "")
	case cachedConfig(id) != "":
		return readConfig(id, cachedConfig(id), id)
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
	var sidecar []byte
	beside := strings.TrimSuffix(path, ".json") + ".hf_quant_config.json"
	if filepath.Base(path) == "config.json" {
		beside = filepath.Join(filepath.Dir(path), "hf_quant_config.json")
	}
	if exists(beside) {
		sidecar, err = document.ReadFile("quantisation", beside, document.ReadAll)
	}
	if err == nil {
		architecture, err = document.ReadFile("model", path, func(r io.Reader) (Architecture, error) { return ReadConfig(name, r, bytes.NewReader(sidecar)) })
	}
	if err != nil {
		return architecture, err
	}
	return architecture.from(checkpoint), nil
}

// folderName names a checkpoint by its repository, or else by the folder of its config.
func folderName(config string) string {
	folder, _ := filepath.Abs(filepath.Dir(config))
	if cacheFolder.MatchString(folder) {
		return repositoryID(folder)
	}
	return filepath.Base(folder)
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
	name, unused := spec.DraftModel, slices.Contains([]string{"mtp", "ngram"}, draftMethod(architecture, spec))
	if spec.SpeculativeTokens.Value == 0 || name == "" || name == spec.Model || unused || configPath(name) == "" && cachedConfig(repositoryID(name)) == "" {
		return architecture, nil
	}
	draft, err := findModel(Spec{Model: name})
	if err != nil {
		return architecture, fmt.Errorf("the draft: %w", err)
	}
	architecture.draft = &draft
	return architecture, nil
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
	snapshots, _ := os.ReadDir(filepath.Join(folder, "snapshots")) // none if it is not cached
	revisions := append([]string{document.HubCommit(folder, "main")}, lo.Map(snapshots, func(e os.DirEntry, _ int) string { return e.Name() })...)
	configs := lo.Map(revisions, func(revision string, _ int) string {
		return filepath.Join(folder, "snapshots", revision, "config.json")
	})
	return lo.FindOrElse(configs, "", exists)
}

// OverLog is Over for what a log says of itself, which may be the zero Spec.
// It warns of each contradiction, in which s wins. Without one, s only adds to the log, whose sizes hold.
func (s Spec) OverLog(log Spec) (Spec, []Warning) {
	var found Warnings
	for _, row := range settings {
		given, said := row.text(&s), row.text(&log)
		found.AddIf(given != "" && said != "" && !strings.EqualFold(given, said) && !s.agrees(row.Name, log),
			"contradicts the log", "using %s %s, but the log says %s", row.Name, given, said)
	}
	if len(found) > 0 {
		log = log.WithoutSizes()
	}
	// A log's own paths are another machine's, but one that a user gives may be a slip.
	if s.Model != log.Model && looksLikePath(s.Model) && !exists(s.Model) {
		named, err := findModel(Spec{Model: s.Model})
		found.AddIf(err == nil, "no such checkpoint", "there is no %s; going by its name, it is taken as %s, which may be quantised otherwise", s.Model, named.Name)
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
		bits, _ := lo.Find([]string{"w8", "w4", "32", "16", "8", "4"}, func(bits string) bool { return strings.Contains(strings.ToLower(name), bits) })
		return strings.TrimPrefix(bits, "w")
	}
	return width(given) == "" || width(logged) == "" || width(given) == width(logged)
}
