// Bench runs Sluice and its peers on the same work. See docs/performance.md.
package main

import (
	"context"
	"os"
	"os/signal"
	"syscall"

	"sluice/internal/bench"
	"sluice/internal/lab"
)

func main() {
	lab.Main(func() int {
		ctx, stop := signal.NotifyContext(context.Background(), os.Interrupt, syscall.SIGTERM)
		defer stop()
		return bench.Main(ctx, os.Args[1:], os.Stdout, os.Stderr)
	})
}
