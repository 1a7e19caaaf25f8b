package main

import (
	"stepcheck/cmd/internal/cli"
	"stepcheck/report"
	"stepcheck/report/describe"
)

type listCmd struct {
	What string `arg:"" name:"models|devices|formats" enum:"models,devices,formats" help:"What to list."`
	JSON bool   `name:"json" help:"Print JSON."`
}

func (listCmd) Help() string {
	return `The names are for --model, --device and --format. Device rates are dense, not sparse, and links are one way.

Example:

	stepcheck list devices`
}

func (c *listCmd) Run(env *cli.Env) error {
	list := map[string]func() *report.Document{"models": describe.Models, "devices": describe.Devices, "formats": describe.Formats}[c.What]
	return env.Print(list(), c.JSON)
}
