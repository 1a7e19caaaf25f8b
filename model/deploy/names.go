package deploy

import (
	"github.com/samber/lo"

	"stepcheck/model"
)

// Names returns what a shell can complete after the flags that take a catalogue name.
func Names() map[string]func() []string {
	models := func() []string {
		return lo.Map(model.Models(), func(a model.Architecture, _ int) string { return a.Name })
	}
	devices := func() []string {
		return lo.Map(model.Devices(), func(d model.Device, _ int) string { return d.ID })
	}
	return map[string]func() []string{"model": models, "device": devices, "to": devices}
}
