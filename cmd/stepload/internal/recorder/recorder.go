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

// Write puts the module in dir, and returns the file's path.
func Write(dir string) (string, error) {
	path := filepath.Join(dir, "stepcheck_recorder.py")
	return path, write(path, source)
}

// WritePlugin also puts the stat-logger plug-in there, and returns its path. The metadata beside
// it makes it a package that vLLM finds on PYTHONPATH, with nothing to install.
func WritePlugin(dir string) (string, error) {
	_, err := Write(dir)
	if err != nil {
		return "", err
	}
	const name = "stepcheck_plugin"
	path, metadata := filepath.Join(dir, name+".py"), filepath.Join(dir, name+"-1.dist-info")
	err = write(path, pluginSource)
	if err != nil {
		return "", err
	}
	err = write(filepath.Join(metadata, "METADATA"), "Metadata-Version: 2.1\nName: "+name+"\nVersion: 1\n")
	if err != nil {
		return "", err
	}
	return path, write(filepath.Join(metadata, "entry_points.txt"), "[vllm.stat_logger_plugins]\nstepcheck = "+name+":StatLogger\n")
}

func write(path, text string) error {
	return outdir.WriteFile("stepload recorder", path, func(w io.Writer) error {
		_, err := io.WriteString(w, text)
		return err
	})
}
