package cli

import (
	"fmt"
	"reflect"
	"slices"
	"strconv"
	"strings"

	"github.com/alecthomas/kong"
	"github.com/samber/lo"

	"stepcheck/model"
)

// decimal reads a whole number in base ten. kong's own reader takes 010 for 8.
var decimal = kong.MapperFunc(func(ctx *kong.DecodeContext, target reflect.Value) error {
	token, err := ctx.Scan.PopValue("number")
	if err != nil {
		return err
	}
	n, err := strconv.ParseInt(strings.ReplaceAll(token.String(), "_", ""), 10, 64)
	switch {
	case err == nil && target.CanInt() && !target.OverflowInt(n):
		target.SetInt(n)
	case err == nil && target.CanUint() && n >= 0 && !target.OverflowUint(uint64(n)):
		target.SetUint(uint64(n))
	case target.CanUint():
		return fmt.Errorf("expected a whole number from 0 to %d, not %q", uint64(1)<<target.Type().Bits()-1, token.String())
	default:
		return fmt.Errorf("expected a whole number, not %q", token.String())
	}
	return nil
})

// textsOf returns the arguments, with the value of each --flag=value in its place.
func textsOf(args []string) (texts []string) {
	for _, arg := range args {
		flag, value, ok := strings.Cut(arg, "=")
		if ok && strings.HasPrefix(flag, "--") {
			arg = value
		}
		texts = append(texts, arg)
	}
	return texts
}

// warnOfRepeats warns of each flag that has lost a value to a later one.
func warnOfRepeats(env *Env, command *kong.Context) {
	given := lo.FilterMap(command.Path, func(step *kong.Path, _ int) (*kong.Flag, bool) { return step.Flag, step.Flag != nil })
	for _, flag := range lo.FindDuplicates(given) {
		keys, hasKeys := keysIn(flag.Target)
		switch {
		case hasKeys && keys < lo.Count(given, flag):
			env.Warnf("--%s is given a key more than once; only its last value counts", flag.Name)
		case hasKeys, flag.IsSlice(), flag.IsBool() && flag.Tag.Negatable == "":
		default:
			env.Warnf("--%s is given more than once; only the last counts", flag.Name)
		}
	}
}

// keysIn counts the keys of a flag that gathers them: a map, or a type with a method Keys.
func keysIn(value reflect.Value) (keys int, hasKeys bool) {
	gatherer, ok := value.Interface().(interface{ Keys() int })
	if ok {
		return gatherer.Keys(), true
	}
	if value.Kind() == reflect.Map {
		return value.Len(), true
	}
	return 0, false
}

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

// printHelp is kong's help, with a subcommand's common flags first. Its tag "common" lists them.
func printHelp(options kong.HelpOptions, ctx *kong.Context) error {
	command := ctx.Selected()
	if command != nil {
		for _, flag := range ctx.Model.Flags {
			flag.Hidden = true // --help and --version
		}
		err := regroup(command, strings.Fields(command.Tag.Get("common")))
		if err != nil {
			return err
		}
	}
	return kong.DefaultHelpPrinter(options, ctx)
}

// regroup puts the named flags first. Those that are left with no group, or in a very small one, come next.
func regroup(command *kong.Node, names []string) error {
	if len(names) == 0 {
		return nil
	}
	var common, other []*kong.Flag
	for _, name := range names {
		flag, found := lo.Find(command.Flags, func(flag *kong.Flag) bool { return flag.Name == name })
		if !found {
			return fmt.Errorf("%s has no flag --%s", command.Name, name)
		}
		common = append(common, flag)
	}
	for _, group := range lo.PartitionBy(lo.Without(command.Flags, common...), titleOf) {
		if len(group) < 3 || titleOf(group[0]) == "" {
			other = append(other, group...)
		}
	}
	setTitle(common, "Common flags")
	setTitle(other, "Other flags")
	command.Flags = lo.Uniq(slices.Concat(common, other, command.Flags))
	return nil
}

func titleOf(flag *kong.Flag) string { return lo.FromPtr(flag.Group).Title }

func setTitle(flags []*kong.Flag, title string) {
	for _, flag := range flags {
		flag.Group = &kong.Group{Key: title, Title: title}
	}
}
