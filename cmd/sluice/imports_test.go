package main

import (
	"go/build"
	"slices"
	"strings"
	"testing"
)

func importsOf(name string) []string { return must(build.ImportDir("../../internal/"+name, 0)).Imports }

func TestTheCoreDoesNoIO(t *testing.T) {
	pure := []string{"addrset", "analyze", "compile", "flowset", "live", "module", "packet", "policy", "program", "reach", "rollout", "schema", "seq", "starter"}
	impure := []string{"crypto/rand", "database/sql", "io/fs", "log", "log/slog", "math/rand/v2", "net", "net/http", "os", "os/exec", "syscall", "golang.org/x/sys/unix"}
	for _, name := range pure {
		for _, path := range importsOf(name) {
			if inner, ours := strings.CutPrefix(path, "sluice/internal/"); slices.Contains(impure, path) || ours && !slices.Contains(pure, inner) {
				t.Errorf("%s imports %s", name, path)
			}
		}
	}
}

func TestTheMachineKnowsNoPolicyAndRunsNoProgram(t *testing.T) {
	for _, name := range []string{"agent", "machine", "nft", "program"} {
		for _, path := range importsOf(name) {
			if slices.Contains([]string{"sluice/internal/policy", "sluice/internal/compile", "sluice/internal/analyze", "os/exec"}, path) {
				t.Errorf("%s imports %s", name, path)
			}
		}
	}
}
