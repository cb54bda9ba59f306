package disk

import (
	"errors"
	"io"
	"io/fs"
	"os"
	"path/filepath"
	"strings"
	"testing"
)

func must(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func TestSaveAndLoad(t *testing.T) {
	path := filepath.Join(t.TempDir(), "new", "state.json")
	var got string
	if err := Load(path, 1, &got); !errors.Is(err, fs.ErrNotExist) {
		t.Errorf("a missing file gave %v", err)
	}
	must(t, Save(path, 2, "a longer first value"))
	must(t, Save(path, 2, "second"))
	if err := Load(path, 1, &got); !errors.Is(err, ErrNewer) || got != "" {
		t.Errorf("a newer format gave %q, %v", got, err)
	}
	if must(t, Load(path, 2, &got)); got != "second" {
		t.Errorf("loaded %q", got)
	}
	for name, want := range map[string]fs.FileMode{path: 0o600, filepath.Dir(path): 0o700} {
		info, err := os.Stat(name)
		if must(t, err); info.Mode().Perm() != want {
			t.Errorf("%s has mode %v, want %v", name, info.Mode(), want)
		}
	}
}

func TestLoadNamesADamagedFile(t *testing.T) {
	path := filepath.Join(t.TempDir(), "state.json")
	for _, content := range []string{"", "{}", `{"format":1,"data":"cut`, `{"format":1,"data":7}`, "\x00\x00"} {
		must(t, os.WriteFile(path, []byte(content), 0o600))
		if err := Load(path, 1, new(string)); err == nil || !strings.Contains(err.Error(), path+" is damaged") {
			t.Errorf("%q gave %v", content, err)
		}
	}
}

func TestUnfinishedWriteLeavesTheOldContent(t *testing.T) {
	dir := t.TempDir()
	path, full := filepath.Join(dir, "state.json"), errors.New("no space")
	must(t, Save(path, 1, "old"))
	check := func(when string) {
		var got string
		if err := Load(path, 1, &got); got != "old" {
			t.Errorf("%s the write: %q, %v", when, got, err)
		}
	}
	err := Replace(path, func(w io.Writer) error {
		_, err := io.WriteString(w, "half")
		check("during")
		return errors.Join(err, full)
	})
	check("after")
	if files, _ := os.ReadDir(dir); !errors.Is(err, full) || len(files) != 1 {
		t.Errorf("got %v and the files %v", err, files)
	}
}

func TestLock(t *testing.T) {
	dir := filepath.Join(t.TempDir(), "state")
	first, err := Lock(dir)
	must(t, err)
	if _, err := Lock(dir); !errors.Is(err, ErrLocked) {
		t.Errorf("a second claim gave %v", err)
	}
	must(t, first.Close())
	second, err := Lock(dir)
	must(t, err)
	must(t, second.Close())
}
