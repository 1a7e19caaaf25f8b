package model

import (
	"cmp"
	"fmt"
	"strings"
)

// OverLog is Over for what a log says of itself, which may be the zero Spec.
// It warns of each contradiction, in which s wins.
func (s Spec) OverLog(log Spec) (Spec, []Warning) {
	var found []Warning
	for _, row := range settings {
		given, said := row.text(&s), row.text(&log)
		if given != "" && said != "" && !strings.EqualFold(given, said) && !s.agrees(row.Name, log) {
			found = append(found, Warning{Kind: "contradicts the log", Message: fmt.Sprintf("using %s %s, but the log says %s", row.Name, given, said)})
		}
	}
	if s.Model != "" && s.Model != log.Model {
		found = append(found, missingCheckpoint(s.Model)...)
	}
	return s.Over(log), found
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
