package found

import (
	"bytes"
	"context"
	"fmt"
	"os"
	"os/exec"
	"strings"
	"time"
)

// patience covers a wait for the lock of iptables or ufw.
const patience = 30 * time.Second

// locate finds a program on PATH, or where a service's short PATH may not look.
func locate(name string) (string, error) {
	for _, candidate := range []string{name, "/usr/sbin/" + name, "/sbin/" + name} {
		if path, err := exec.LookPath(candidate); err == nil {
			return path, nil
		}
	}
	return "", fmt.Errorf("%s is not installed where the agent runs", name)
}

// run runs a firewall's own program, and returns its output.
func run(ctx context.Context, input, name string, args ...string) (string, error) {
	path, err := locate(name)
	if err != nil {
		return "", err
	}
	// A change that is cut short can leave ufw half loaded, so one that has begun is seen through.
	if err := ctx.Err(); err != nil {
		return "", err
	}
	ctx, cancel := context.WithTimeout(context.WithoutCancel(ctx), patience)
	defer cancel()
	var stdout, stderr bytes.Buffer
	cmd := exec.CommandContext(ctx, path, args...)
	cmd.Env = append(os.Environ(), "LC_ALL=C", "LANGUAGE=C")
	cmd.Stdin, cmd.Stdout, cmd.Stderr, cmd.WaitDelay = strings.NewReader(input), &stdout, &stderr, time.Second
	if err := cmd.Run(); err != nil {
		said := strings.Join(strings.Fields(stderr.String()), " ")
		if ctx.Err() != nil {
			err = fmt.Errorf("no answer within %s", patience)
		}
		return "", fmt.Errorf("%s %s: %w: %.300s", name, strings.Join(args, " "), err, said)
	}
	return stdout.String(), nil
}
