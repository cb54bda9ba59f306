package nft_test

import (
	"bytes"
	"os/exec"
	"regexp"
	"slices"
	"strings"
	"testing"

	"sluice/internal/analyze"
	"sluice/internal/lab"
	"sluice/internal/nft"
	"sluice/internal/policy"
)

func TestMain(m *testing.M) { lab.Main(m.Run) }

func must[T any](v T, err error) T {
	if err != nil {
		panic(err)
	}
	return v
}

// device is a namespace with a connection to its kernel.
type device struct {
	*lab.Node
	*nft.Kernel
	t   testing.TB
	lab *lab.Lab
}

func newDevice(t testing.TB) *device {
	t.Helper()
	d := &device{t: t, lab: lab.New()}
	t.Cleanup(d.lab.Close)
	if d.Node = d.lab.Node("device"); d.lab.Err() != nil {
		t.Fatal(d.lab.Err())
	}
	d.reopen()
	return d
}

// reopen forgets all that the Kernel remembers, as a new process would.
func (d *device) reopen() {
	if err := d.Do(func() (err error) {
		d.Kernel, err = nft.Open()
		return err
	}); err != nil {
		d.t.Fatal(err)
	}
	kernel := d.Kernel
	d.t.Cleanup(func() { _ = kernel.Close() })
}

func (d *device) apply(r *nft.Ruleset) nft.Operations {
	d.t.Helper()
	ops, err := d.Apply(r)
	if err != nil {
		d.t.Fatalf("%v\n%s", err, r.Text())
	}
	return ops
}

// nft runs the nft program, which knows nothing of this package, on a script.
func (d *device) nft(script string) string {
	d.t.Helper()
	out, err := d.tryNFT(script)
	if err != nil {
		d.t.Fatalf("nft: %v\n%s", err, out)
	}
	return out
}

func (d *device) tryNFT(script string) (string, error) {
	var out bytes.Buffer
	cmd := exec.CommandContext(d.t.Context(), "nft", "-f", "-")
	cmd.Stdin, cmd.Stdout, cmd.Stderr = strings.NewReader(script), &out, &out
	err := d.Run(cmd)
	return out.String(), err
}

var counterValues = regexp.MustCompile(`counter packets \d+ bytes \d+`)

// listing returns the table's sets and chains as nft prints them, in name order.
func (d *device) listing() []string {
	text := counterValues.ReplaceAllString(d.nft("list table inet sluice"), "counter")
	text = strings.TrimSuffix(strings.TrimPrefix(text, "table inet sluice {\n"), "\n}\n")
	blocks := strings.Split(text, "\n\n")
	slices.Sort(blocks)
	return blocks
}

func load(t testing.TB, text string) *analyze.Revision {
	t.Helper()
	r, err := analyze.Load([]policy.File{{Name: "test.yaml", Text: text}}, nil)
	if err != nil {
		t.Fatalf("%v\n%s", err, text)
	}
	return r
}
