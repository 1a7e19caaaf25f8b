package model

import "runtime/debug"

// programVersion is set by the linker in release builds.
var programVersion string

// Version returns this program's release, or what the Go toolchain recorded of the build.
func Version() string {
	if programVersion != "" {
		return programVersion
	}
	info, ok := debug.ReadBuildInfo()
	if ok && info.Main.Version != "" {
		return info.Main.Version
	}
	return "(devel)"
}
