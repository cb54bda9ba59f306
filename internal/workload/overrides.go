package workload

import (
	"context"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"syscall"
	"time"

	"sluice/internal/disk"
	"sluice/internal/module"
	"sluice/internal/program"
)

// hookPatience lets a hook recreate containers, and pull an image if it must.
const hookPatience = 5 * time.Minute

// FindHook returns the full path of the program that a machine's own configuration names as its hook, if it names one.
func FindHook(name string) (string, error) {
	if name == "" {
		return "", nil
	}
	path, err := exec.LookPath(name)
	if err != nil {
		return "", fmt.Errorf("--hook: %w; name one executable file, without arguments", err)
	}
	return filepath.Abs(path)
}

// overrides is the directory of Compose files. Beside NAME.yaml stands NAME.done, a copy of what
// the hook last succeeded with, so a change is neither lost nor repeated when the agent restarts.
type overrides string

func (o overrides) file(name string) string { return filepath.Join(string(o), name+".yaml") }
func (o overrides) done(name string) string { return filepath.Join(string(o), name+".done") }

func holds(path, text string) bool {
	have, err := os.ReadFile(path)
	return err == nil && string(have) == text
}

func put(path, text string) error {
	if holds(path, text) {
		return nil
	}
	if err := os.MkdirAll(filepath.Dir(path), 0o700); err != nil {
		return err
	}
	return disk.Replace(path, func(w io.Writer) error {
		_, err := io.WriteString(w, text)
		return err
	})
}

// write makes the directory hold the modules' files and no others.
func (o overrides) write(modules []program.Module) (err error) {
	for _, m := range modules {
		err = errors.Join(err, put(o.file(m.Name), module.Override(m.Containers)))
	}
	entries, listErr := os.ReadDir(string(o))
	if !errors.Is(listErr, fs.ErrNotExist) {
		err = errors.Join(err, listErr)
	}
	for _, entry := range entries {
		kind := filepath.Ext(entry.Name())
		if (kind == ".yaml" || kind == ".done") && !slices.ContainsFunc(modules, func(m program.Module) bool { return m.Name+kind == entry.Name() }) {
			err = errors.Join(err, os.Remove(filepath.Join(string(o), entry.Name())))
		}
	}
	if err != nil {
		return fmt.Errorf("writing the Compose overrides: %w", err)
	}
	return nil
}

// due reports whether the hook has yet to succeed with a module's mappings.
func (o overrides) due(m program.Module) bool {
	return !holds(o.done(m.Name), module.Override(m.Containers))
}

// runHook runs the hook for a module whose file has been written.
func (o overrides) runHook(ctx context.Context, hook string, limit time.Duration, m program.Module) error {
	// Whatever a hook that fails has done, the containers may no longer be as the last one left them.
	if err := os.Remove(o.done(m.Name)); err != nil && !errors.Is(err, fs.ErrNotExist) {
		return err
	}
	ctx, cancel := context.WithTimeout(ctx, limit)
	defer cancel()
	var output tail
	cmd := exec.CommandContext(ctx, hook, m.Name, o.file(m.Name))
	cmd.Env = append(os.Environ(), "SLUICE_MODULE="+m.Name, "SLUICE_OVERRIDE="+o.file(m.Name))
	cmd.Stdout, cmd.Stderr, cmd.WaitDelay = &output, &output, time.Second
	cmd.SysProcAttr = &syscall.SysProcAttr{Setpgid: true}
	cmd.Cancel = func() error { return syscall.Kill(-cmd.Process.Pid, syscall.SIGKILL) }
	// ErrWaitDelay says that it succeeded, and left something running that holds its output.
	if err := cmd.Run(); err != nil && !errors.Is(err, exec.ErrWaitDelay) {
		if errors.Is(ctx.Err(), context.DeadlineExceeded) {
			err = fmt.Errorf("it did not end within %s", limit)
		}
		return errors.New(strings.TrimSuffix(fmt.Sprintf("%s: %s", err, printable(string(output))), ": "))
	}
	return put(o.done(m.Name), module.Override(m.Containers))
}

// tail keeps the end of what is written to it.
type tail []byte

func (t *tail) Write(p []byte) (int, error) {
	*t = append(*t, p...)
	*t = (*t)[max(0, len(*t)-400):]
	return len(p), nil
}
