package main

import (
	"os"
	"path/filepath"
	"testing"

	"sluice/internal/lab"
)

// asSluice makes the test binary act as the real one, so that the race detector watches servers and agents too.
const asSluice = "SLUICE_TEST_AS_MAIN"

// binary is the path of a program named sluice. Its directory is first on PATH.
var binary string

func TestMain(m *testing.M) {
	if os.Getenv(asSluice) != "" {
		main()
	}
	lab.Main(func() int {
		dir := must(os.MkdirTemp("", "sluice-test-"))
		defer func() { _ = os.RemoveAll(dir) }()
		binary = filepath.Join(dir, "sluice")
		for _, err := range []error{
			os.Symlink(must(os.Executable()), binary),
			os.Setenv("PATH", dir+string(os.PathListSeparator)+os.Getenv("PATH")),
			os.Setenv(asSluice, "1"),
			os.Setenv("GORACE", "atexit_sleep_ms=0 halt_on_error=1"),
		} {
			must(0, err)
		}
		return m.Run()
	})
}

func must[T any](v T, err error) T {
	if err != nil {
		panic(err)
	}
	return v
}
