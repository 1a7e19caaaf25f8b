package cli

import (
	"fmt"
	"reflect"
	"slices"
	"strings"

	"github.com/alecthomas/kong"
	"github.com/samber/lo"

	"stepcheck/model"
)

// settingFlags gives a command the flags of a model.Spec among its fields. The field's tag names the
// groups that it takes, less some settings: `settings:"Deployment Scheduler -max-model-len"`.
func settingFlags() []kong.Option {
	// kong first makes one flag of the field, which holds the place of its own.
	placeholder := kong.TypeMapper(reflect.TypeFor[model.Spec](), kong.MapperFunc(nil))
	return []kong.Option{placeholder, kong.PostBuild(func(k *kong.Kong) error {
		for _, command := range k.Model.Leaves(false) {
			command.Flags = lo.FlatMap(command.Flags, func(flag *kong.Flag, _ int) []*kong.Flag { return expand(flag) })
		}
		return nil
	})}
}

func expand(field *kong.Flag) (flags []*kong.Flag) {
	spec, ok := field.Target.Addr().Interface().(*model.Spec)
	if !ok {
		return []*kong.Flag{field}
	}
	wanted := strings.Fields(field.Tag.Get("settings"))
	for _, setting := range model.Settings() {
		if slices.Contains(wanted, string(setting.Group)) && !slices.Contains(wanted, "-"+setting.Name) {
			flags = append(flags, settingFlag(setting, spec))
		}
	}
	return flags
}

func settingFlag(setting model.Setting, spec *model.Spec) *kong.Flag {
	value := &kong.Value{Name: setting.Name, Help: setting.Help, OrigHelp: setting.Help, Tag: &kong.Tag{}, Target: reflect.ValueOf(new(string)).Elem()}
	if setting.Kind == model.Switch {
		value.Tag.Negatable, value.Target = "_", reflect.ValueOf(new(bool)).Elem()
	}
	value.Mapper = kong.MapperFunc(func(ctx *kong.DecodeContext, _ reflect.Value) error {
		if setting.Kind == model.Switch && ctx.Scan.Peek().Type != kong.FlagValueToken {
			return spec.Set(setting.Name, "true")
		}
		token, err := ctx.Scan.PopValue("value")
		if err != nil {
			return err
		}
		return spec.Set(setting.Name, fmt.Sprint(token.Value))
	})
	group := string(setting.Group)
	value.Flag = &kong.Flag{Value: value, Short: setting.Short, PlaceHolder: setting.Form, Group: &kong.Group{Key: group, Title: group}}
	return value.Flag
}

// CatalogueNames returns what a shell can complete after the flags that take a catalogue name.
func CatalogueNames() map[string]func() []string {
	models := func() []string {
		return lo.Map(model.Models(), func(a model.Architecture, _ int) string { return a.Name })
	}
	devices := func() []string {
		return lo.Map(model.Devices(), func(d model.Device, _ int) string { return d.ID })
	}
	return map[string]func() []string{"model": models, "device": devices, "to": devices}
}

// WarnOfSplitBudget warns of a list of token budgets, such as 8,192, that may have been meant as one number.
func (e *Env) WarnOfSplitBudget(budgets []int) {
	for i := 1; i < len(budgets); i++ {
		first, second := budgets[i-1], budgets[i]
		powerOfTwo := second > first && second&(second-1) == 0 // as in 64,128
		if first < 100 && second < 1000 && !powerOfTwo {
			e.Warnf("--max-num-batched-tokens has the two budgets %d and %d; if you meant one, write %[1]d%03[2]d without a comma", first, second)
			return
		}
	}
}
