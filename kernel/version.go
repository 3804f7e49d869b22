package kernel

import (
	"fmt"
	"runtime"
	"runtime/debug"
	"strings"
)

// version is for the linker to set. See [Version].
var version string

// Version returns the program's version, which --version prints and ops reports. It is that
// of the main module, unless it was set at link time:
//
//	go build -ldflags "-X github.com/keelson/keelson/kernel.version=1.4.2"
func Version() string {
	if info, ok := debug.ReadBuildInfo(); ok && version == "" {
		return info.Main.Version
	}
	return version
}

// buildInformation is the answer to --version.
func buildInformation(program string) string {
	var b strings.Builder
	fmt.Fprintf(&b, "%s %s\n  %s %s/%s\n", program, Version(), runtime.Version(), runtime.GOOS, runtime.GOARCH)
	info, ok := debug.ReadBuildInfo()
	if !ok {
		return b.String()
	}
	for _, setting := range info.Settings {
		if strings.HasPrefix(setting.Key, "vcs.") {
			fmt.Fprintf(&b, "  %s %s\n", setting.Key, setting.Value)
		}
	}
	for _, dep := range info.Deps {
		if strings.HasSuffix(dep.Path, "/keelson") {
			fmt.Fprintf(&b, "  keelson %s\n", dep.Version)
		}
	}
	return b.String()
}
