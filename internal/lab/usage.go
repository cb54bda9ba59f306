package lab

import (
	"fmt"
	"os"
	"path/filepath"
	"strconv"
	"strings"
	"time"
)

// Usage is what a running process holds, and what it has used so far.
type Usage struct {
	// Resident and Peak are bytes of memory.
	Resident, Peak int64
	CPU            time.Duration
}

func (p *Process) proc(name string) string {
	return fmt.Sprintf("/proc/%d/%s", p.cmd.Process.Pid, name)
}

// Usage reads the process's figures. Its CPU time is that of the threads that it has now.
func (p *Process) Usage() (u Usage, err error) {
	status, err := os.ReadFile(p.proc("status"))
	if err != nil {
		return u, err
	}
	first := func(text string) int64 {
		word, _, _ := strings.Cut(strings.TrimSpace(text), " ")
		n, _ := strconv.ParseInt(word, 10, 64) // A thread that has just ended counts as zero.
		return n
	}
	kilobytes := func(name string) int64 {
		_, rest, _ := strings.Cut(string(status), name)
		return first(rest) << 10
	}
	u.Resident, u.Peak = kilobytes("VmRSS:"), kilobytes("VmHWM:")
	threads, err := filepath.Glob(p.proc("task/*/schedstat"))
	for _, thread := range threads {
		text, _ := os.ReadFile(thread)
		u.CPU += time.Duration(first(string(text)))
	}
	if err == nil && u.CPU == 0 {
		err = fmt.Errorf("%s gives no CPU time", p.proc("schedstat"))
	}
	return u, err
}

// ResetPeak has Usage's Peak start again from what the process holds now.
func (p *Process) ResetPeak() error { return os.WriteFile(p.proc("clear_refs"), []byte("5"), 0o200) }
