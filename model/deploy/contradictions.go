package deploy

import (
	"fmt"
	"strings"

	"stepcheck/model"
)

// Spec is Settings.Spec for a command that has no scheduler.
func (f Flags) Spec(log model.Spec) (model.Spec, []model.Warning) {
	return Settings{Flags: f}.Spec(log)
}

// Spec lays s over what a log says of itself, which may be the zero Spec.
// It warns of each contradiction, in which s wins.
func (s Settings) Spec(log model.Spec) (model.Spec, []model.Warning) {
	var warnings []model.Warning
	logged := FromSpec(log).Stated()
	for _, r := range s.rows() {
		given, said := r.text(), logged[r.name]
		if given != "" && said != "" && !same(r.name, given, said, log) {
			message := fmt.Sprintf("using %s %s, but the log says %s", r.name, given, said)
			warnings = append(warnings, model.Warning{Kind: "contradicts the log", Message: message})
		}
	}
	if s.Model != "" && s.Model != log.Model {
		warnings = append(warnings, missingCheckpoint(s.Model)...)
	}
	return s.Apply(log), warnings
}

// same reports whether two spellings of a setting mean the same.
func same(name, given, logged string, log model.Spec) bool {
	if strings.EqualFold(given, logged) {
		return true
	}
	switch name {
	case "model":
		return sameModel(given, log)
	case "speculative":
		var s Speculation
		return s.UnmarshalText([]byte(given)) == nil && s.agrees(log)
	case "device":
		return sameDevice(given, logged)
	case "weight-bits", "kv-bits", "dtype":
		return sameWidth(given, logged)
	}
	return false
}

// missingCheckpoint warns of a path that is not there, whose last part names a known model.
// A log's own paths are another machine's, but one that a user gives may be a slip.
func missingCheckpoint(path string) []model.Warning {
	if !looksLikePath(path) || exists(path) {
		return nil
	}
	found, err := findModel(model.Spec{Model: path})
	if err != nil {
		return nil
	}
	message := fmt.Sprintf("there is no %s; going by its name, it is taken as %s, which may be quantised otherwise", path, found.Name)
	return []model.Warning{{Kind: "no such checkpoint", Message: message}}
}

// The tests below take a name that cannot be looked up as no contradiction:
// that is when a user has to give the flag.

func sameModel(given string, log model.Spec) bool {
	a, errA := findModel(model.Spec{Model: given})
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
	b, errB := model.LookupDevice(logged)
	_, notInCatalogue := model.LookupDevice(given)
	return errA != nil || errB != nil || a.ID == b.ID || notInCatalogue != nil && a.Family == b.Family
}

// NameOneDevice reports whether two names, such as h100 and H100-SXM, surely stand for one device.
func NameOneDevice(a, b string) bool {
	first, errA := model.LookupDevice(a)
	second, errB := model.LookupDevice(b)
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
