// Manual writes the man pages and the shell completions for a release: manual DIR VERSION.
//
// It is a program of its own so that sluice does not carry a Markdown renderer.
package main

import (
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"strings"

	"github.com/spf13/cobra"
	"github.com/spf13/cobra/doc"

	"sluice/internal/cli"
)

func main() {
	err := errors.New("usage: manual DIR VERSION")
	if len(os.Args) == 3 {
		err = write(os.Args[1], os.Args[2])
	}
	if err != nil {
		fmt.Fprintln(os.Stderr, err)
		os.Exit(1)
	}
}

func write(dir, version string) error {
	man, completions := filepath.Join(dir, "man"), filepath.Join(dir, "completions")
	// Without a home, the defaults of flags are root's and not those of whoever builds.
	if err := errors.Join(os.Unsetenv("HOME"), os.MkdirAll(man, 0o755), os.MkdirAll(completions, 0o755)); err != nil {
		return err
	}
	root := cli.Commands()
	root.DisableAutoGenTag = true
	err := errors.Join(
		root.GenBashCompletionFileV2(filepath.Join(completions, "sluice.bash"), true),
		root.GenZshCompletionFile(filepath.Join(completions, "_sluice")),
		root.GenFishCompletionFile(filepath.Join(completions, "sluice.fish"), true))
	escape(root)
	return errors.Join(err, doc.GenManTree(root, &doc.GenManHeader{Section: "1", Source: "Sluice " + version, Manual: "Sluice Manual"}, man))
}

var markup = strings.NewReplacer("*", `\*`, "<", `\<`, ">", `\>`)

// escape keeps help text from being read as Markdown.
func escape(cmd *cobra.Command) {
	cmd.Short, cmd.Long = markup.Replace(cmd.Short), markup.Replace(cmd.Long)
	for _, sub := range cmd.Commands() {
		escape(sub)
	}
}
