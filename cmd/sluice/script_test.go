package main

import (
	"errors"
	"flag"
	"os"
	"os/exec"
	"strconv"
	"strings"
	"testing"

	"github.com/rogpeppe/go-internal/testscript"
)

var updateScripts = flag.Bool("update-scripts", false, "rewrite the expected output in testdata/script")

// TestScripts runs the offline commands as an operator does.
func TestScripts(t *testing.T) {
	testscript.Run(t, testscript.Params{
		Dir: "testdata/script", UpdateScripts: *updateScripts, RequireUniqueNames: true,
		Setup: func(env *testscript.Env) error {
			env.Setenv(asSluice, "1")
			env.Setenv("GORACE", os.Getenv("GORACE"))
			return nil
		},
		Cmds: map[string]func(*testscript.TestScript, bool, []string){"exits": scriptExits, "edit": scriptEdit},
	})
}

// scriptExits is "exits STATUS PROGRAM ARG...".
func scriptExits(ts *testscript.TestScript, neg bool, args []string) {
	if neg || len(args) < 2 {
		ts.Fatalf("usage: exits STATUS PROGRAM ARG...")
	}
	status, err := 0, ts.Exec(args[1], args[2:]...)
	if exit, ok := errors.AsType[*exec.ExitError](err); ok {
		status, err = exit.ExitCode(), nil
	}
	ts.Check(err)
	if strconv.Itoa(status) != args[0] {
		ts.Fatalf("the exit status is %d", status)
	}
}

// scriptEdit is "edit FROM TO OLD NEW [OLD NEW]...". It copies a file with replacements, which may use Go's escapes.
func scriptEdit(ts *testscript.TestScript, neg bool, args []string) {
	if neg || len(args) < 4 || len(args)%2 != 0 {
		ts.Fatalf("usage: edit FROM TO OLD NEW [OLD NEW]...")
	}
	unescape := func(arg string) string {
		text, err := strconv.Unquote(`"` + strings.ReplaceAll(arg, `"`, `\"`) + `"`)
		ts.Check(err)
		return text
	}
	text := ts.ReadFile(args[0])
	for pairs := args[2:]; len(pairs) > 0; pairs = pairs[2:] {
		if !strings.Contains(text, unescape(pairs[0])) {
			ts.Fatalf("%s has no %q", args[0], pairs[0])
		}
		text = strings.ReplaceAll(text, unescape(pairs[0]), unescape(pairs[1]))
	}
	ts.Check(os.WriteFile(ts.MkAbs(args[1]), []byte(text), 0o600))
}
