// Package bench runs the built program and its peers on the same work, in private network namespaces.
//
// A time only counts once packets, or the server's own answer, have shown that the work was done.
package bench

import (
	"cmp"
	"context"
	"errors"
	"flag"
	"fmt"
	"io"
	"os"
	"path/filepath"
	"runtime"
	"slices"
	"strings"
	"time"

	"sluice/internal/lab"
)

// row is one kind of work.
type row struct {
	name string
	// work describes it, with a verb for its size.
	work string
	size int
	run  func(*trial)
}

var rows = []row{
	{"packets", "new flows through %d host-and-port rules, the last one matching", 10_000, packetRate},
	{"rules", "loading %d host-and-port rules, as a whole process", 10_000, loadRules},
	{"prefixes", "loading %d disjoint prefixes from a list file, as a whole process", 100_000, loadPrefixes},
	{"member", "one member changes among %d prefixes", 100_000, changeMember},
	{"edit", "one rule changes among %d, from apply to confirmation", 10_000, changeRule},
	{"plan", "plan with %d rules, a zone for every 50 and a device for every 10", 10_000, planning},
	{"rollout", "a two-generation rollout to %d agents with stand-in kernels", 10_000, rollOut},
	{"idle", "an idle agent that holds %d prefixes", 100_000, idleAgent},
}

type options struct {
	binary string
	// runs is how often each thing is measured.
	runs int
	// peers names those that take part, and patience is how long one may take for one step.
	peers    []string
	patience time.Duration
	// keep is a directory in which the rows' files stay.
	keep string
}

// Main runs the command, and returns its exit status. A missed target is a result, and no failure.
func Main(ctx context.Context, args []string, stdout, stderr io.Writer) int {
	var o options
	var names []string
	for _, r := range rows {
		names = append(names, r.name)
	}
	flags := flag.NewFlagSet("bench", flag.ContinueOnError)
	flags.SetOutput(stderr)
	flags.StringVar(&o.binary, "binary", "bin/sluice", "the `program` to measure")
	flags.IntVar(&o.runs, "runs", 5, "how often each thing is measured; slow peers are measured less often")
	flags.DurationVar(&o.patience, "patience", 90*time.Second, "how long a peer may take for one step")
	flags.StringVar(&o.keep, "keep", "", "leave each row's policies, state and logs under this `directory`, which must be in the temporary one")
	picked := flags.String("rows", strings.Join(names, ","), "the rows to run")
	peers := flags.String("peers", "nft,shorewall,firewalld", "the peers to run, or none")
	scale := flags.Float64("scale", 1, "a factor for each row's size, such as 0.1 or 10; targets are only judged at 1")
	if flags.Parse(args) != nil {
		return 2
	}
	o.peers = strings.Split(*peers, ",")
	err := errors.Join(among("-rows", strings.Split(*picked, ","), names), among("-peers", o.peers, []string{"nft", "shorewall", "firewalld", "none"}))
	if o.runs < 1 || !(*scale >= 0.001) || flags.NArg() > 0 {
		err = errors.Join(err, errors.New("-runs must be at least 1 and -scale at least 0.001, and there are no arguments"))
	}
	if err != nil {
		_, _ = fmt.Fprintln(stderr, err)
		return 2
	}

	out, status := &report{to: stdout}, 0
	if o.binary, err = filepath.Abs(o.binary); err == nil {
		err = o.try(ctx, out, row{name: "versions", run: describeMachine}, 0)
	}
	if err != nil {
		_, _ = fmt.Fprintln(stderr, err)
		return 1
	}
	for _, r := range rows {
		if !slices.Contains(strings.Split(*picked, ","), r.name) || ctx.Err() != nil {
			continue
		}
		size := max(int(float64(r.size)**scale), 2)
		out.line("\n%s: "+r.work, r.name, size)
		if err := o.try(ctx, out, r, size); err != nil {
			out.line("  FAILED: %v", err)
			status = 1
		}
	}
	out.line("\nTargets: %d met, %d missed.", out.met, out.missed)
	return status
}

func among(flag string, given, known []string) error {
	for _, name := range given {
		if !slices.Contains(known, name) {
			return fmt.Errorf("%s: there is no %q; choose among %s", flag, name, strings.Join(known, ","))
		}
	}
	return nil
}

// trial is one run of a row. As in a test, a step that fails ends it, so a row reads straight through.
// Only the row's own goroutine may call check.
type trial struct {
	options
	*report
	ctx  context.Context //nolint:containedctx // A trial is one call, like a test.
	size int
	dir  string
	lab  *lab.Lab
	// labs has that one and the sites'.
	labs []*lab.Lab
	err  error
}

func (o options) try(ctx context.Context, out *report, r row, size int) (err error) {
	t := &trial{options: o, report: out, ctx: ctx, size: size, lab: lab.New()}
	t.labs, out.judging = []*lab.Lab{t.lab}, size == r.size
	if o.keep != "" {
		if err := os.MkdirAll(o.keep, 0o700); err != nil {
			return err
		}
	}
	if t.dir, err = os.MkdirTemp(o.keep, "bench-"+r.name+"-"); err != nil {
		return err
	}
	done := make(chan struct{})
	go func() {
		defer close(done)
		r.run(t)
	}()
	<-done
	for _, l := range t.labs {
		l.Close()
	}
	if o.keep == "" {
		err = os.RemoveAll(t.dir)
	}
	return cmp.Or(t.err, err)
}

// check ends the trial if there is an error, or if building the lab has failed.
func (t *trial) check(err error) {
	for _, l := range t.labs {
		err = cmp.Or(l.Err(), err)
	}
	if t.err = err; err != nil {
		runtime.Goexit()
	}
}

// insist ends the trial unless something holds.
func (t *trial) insist(holds bool, format string, args ...any) {
	if !holds {
		t.check(fmt.Errorf(format, args...))
	}
}

// timed returns the seconds that a step took.
func (t *trial) timed(step func() error) float64 {
	start := time.Now()
	t.check(step())
	return time.Since(start).Seconds()
}

// fleet returns a fleet with a directory of its own, whose server and operator are on a node.
func (t *trial) fleet(control *lab.Node) *lab.Fleet {
	dir, err := os.MkdirTemp(t.dir, "fleet-")
	t.check(err)
	return &lab.Fleet{Binary: t.binary, Dir: dir, Control: control}
}

// serve starts a fleet's server. It can reach no source of groups but the files in the fleet's directory.
func (t *trial) serve(f *lab.Fleet, listen string) *lab.Process {
	server, err := f.Serve(t.ctx, "--listen", listen, "--feed-dir", f.Dir, "--asn-source", f.Path("no-table"), "--resolver", "127.0.0.1:1")
	t.check(err)
	return server
}

// sluice runs a command of the operator's, and returns its output.
func (t *trial) sluice(f *lab.Fleet, args ...string) string {
	out, err := f.Run(t.ctx, args...)
	t.check(err)
	return out
}

func (t *trial) usage(p *lab.Process) lab.Usage {
	u, err := p.Usage()
	t.check(err)
	return u
}

func (t *trial) pause(d time.Duration) {
	select {
	case <-time.After(d):
	case <-t.ctx.Done():
		t.check(t.ctx.Err())
	}
}
