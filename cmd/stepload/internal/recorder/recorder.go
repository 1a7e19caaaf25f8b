// Package recorder holds the Python modules that make an unmodified vLLM write step logs.
package recorder

import (
	_ "embed"
	"io"
	"path/filepath"

	"stepcheck/cmd/internal/outdir"
)

const (
	// Flag and Class are the two arguments that make vLLM load the module from PYTHONPATH.
	Flag  = "--scheduler-cls"
	Class = "stepcheck_recorder.Scheduler"
	// PluginFlag makes vLLM time the steps that the plug-in writes.
	PluginFlag = "--enable-logging-iteration-details"

	// FolderVariable names the environment variable that says where the logs go.
	FolderVariable = "STEPCHECK_LOG_DIR"
	// KeepAll is the environment entry with which no part of a log is deleted.
	KeepAll = "STEPCHECK_LOG_FILES=0"
	// Logs matches their names.
	Logs = "steps-*.jsonl"
)

var (
	//go:embed stepcheck_recorder.py
	source string
	//go:embed stepcheck_plugin.py
	pluginSource string
)

// Write puts the module in dir, and returns its path. With the stat-logger plug-in, it returns that one's. The
// metadata beside the plug-in makes it a package that vLLM finds on PYTHONPATH, with nothing to install.
func Write(dir string, plugin bool) (path string, err error) {
	const name = "stepcheck_plugin"
	files := [][2]string{{"stepcheck_recorder.py", source}}
	if plugin {
		files = append(files,
			[2]string{name + "-1.dist-info/METADATA", "Metadata-Version: 2.1\nName: " + name + "\nVersion: 1\n"},
			[2]string{name + "-1.dist-info/entry_points.txt", "[vllm.stat_logger_plugins]\nstepcheck = " + name + ":StatLogger\n"},
			[2]string{name + ".py", pluginSource})
	}
	for _, file := range files {
		path = filepath.Join(dir, file[0])
		err = outdir.WriteFile("stepload recorder", path, func(w io.Writer) error {
			_, err := io.WriteString(w, file[1])
			return err
		})
		if err != nil {
			return "", err
		}
	}
	return path, nil
}
