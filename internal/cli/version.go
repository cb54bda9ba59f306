package cli

import (
	"cmp"
	"context"
	"runtime"
	"runtime/debug"
	"strings"

	"github.com/spf13/cobra"
)

// release is set by the linker in a packaged build. Any other goes by what Go has recorded of the checkout.
var release string

// build says what this program is.
type build struct {
	Version  string `json:"version"`
	Commit   string `json:"commit,omitempty"`
	Go       string `json:"go"`
	Platform string `json:"platform"`
}

func thisBuild() build {
	b := build{Version: release, Go: runtime.Version(), Platform: runtime.GOOS + "/" + runtime.GOARCH}
	if info, ok := debug.ReadBuildInfo(); ok {
		b.Version = cmp.Or(b.Version, strings.Trim(strings.TrimPrefix(info.Main.Version, "v"), "()"))
		for _, setting := range info.Settings {
			if setting.Key == "vcs.revision" {
				b.Commit = setting.Value
			}
		}
	}
	b.Version = cmp.Or(b.Version, "devel")
	return b
}

func (s *session) version() *cobra.Command {
	return s.command("version", "Print the version of this program", "sluice version", 0, 0, func(context.Context, []string) error {
		b := thisBuild()
		return report(s, b, func() { s.printf("sluice %s (%s, %s)", b.Version, b.Go, b.Platform) })
	})
}

// Commands returns the whole tree of commands, to be described and not run.
func Commands() *cobra.Command { return new(session).root() }
