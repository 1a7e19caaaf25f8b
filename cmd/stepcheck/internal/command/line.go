// Package command builds the command lines that stepcheck prints for vLLM.
package command

import (
	"encoding/json"
	"fmt"
	"reflect"
	"strings"

	"stepcheck/model"

	"github.com/samber/lo"
)

// A Line is a program's arguments.
type Line []string

// Add appends a flag with its value, unless that is empty or zero.
func (c *Line) Add(flag string, value any) {
	text := fmt.Sprint(value)
	switch {
	case reflect.ValueOf(value).IsZero():
	case value == true:
		*c = append(*c, "--"+flag)
	case strings.HasPrefix(text, "-"): // it would pass for a flag
		*c = append(*c, "--"+flag+"="+text)
	default:
		*c = append(*c, "--"+flag, text)
	}
}

// addSwitch appends --flag or --no-flag, if either is stated.
func (c *Line) addSwitch(flag string, on model.Optional[bool]) {
	if on.Known {
		c.Add(lo.Ternary(on.Value, "", "no-")+flag, true)
	}
}

func asJSON(object map[string]any) string {
	text, _ := json.Marshal(object) // plain values
	return string(text)
}
