package workload

import (
	"context"
	"fmt"
	"log/slog"
	"net"
	"net/netip"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"sync"
	"testing"
	"time"

	"sluice/internal/api"
	"sluice/internal/lab"
	"sluice/internal/module"
	"sluice/internal/packet"
	"sluice/internal/program"
)

func TestMain(m *testing.M) { lab.Main(m.Run) }

func check(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

// keeper returns a keeper whose hook notes its arguments in DIR/calls, and then runs DIR/then if there is one.
func keeper(t *testing.T, dir string) *Keeper {
	hook := filepath.Join(dir, "a hook")
	check(t, os.WriteFile(hook, []byte(`#!/bin/sh
		cd "${0%/*}"; test "$1 $2" = "$SLUICE_MODULE $SLUICE_OVERRIDE" && echo "$1" $(grep -o '[0-9]*:22' "$2") >>calls
		test ! -e then || . ./then`), 0o700))
	return New(Config{Dir: dir, Hook: hook, Log: slog.New(slog.DiscardHandler)})
}

func calls(dir string) string {
	text, _ := os.ReadFile(filepath.Join(dir, "calls"))
	return strings.ReplaceAll(string(text), "\n", ";")
}

func publishing(t *testing.T, port int, names ...string) *program.Program {
	var mapping module.Mapping
	check(t, mapping.UnmarshalText(fmt.Appendf(nil, "%d:22/tcp", port)))
	p := &program.Program{}
	for _, name := range names {
		p.Workloads.Modules = append(p.Workloads.Modules, program.Module{Name: name, Containers: []module.Container{{Name: "app", Publish: []module.Mapping{mapping}}}})
	}
	return p
}

func TestTheHookRunsOncePerChange(t *testing.T) {
	dir := t.TempDir()
	deliver := func(p *program.Program, want string) {
		t.Helper()
		k := keeper(t, dir) // Each step is a restart.
		k.Deliver(p)
		check(t, k.RunHooks(t.Context()))
		if got := calls(dir); got != want {
			t.Fatalf("the calls are %q, not %q", got, want)
		}
	}
	deliver(publishing(t, 2222, "forge"), "forge 2222:22;")
	deliver(publishing(t, 2222, "forge", "wiki"), "forge 2222:22;wiki 2222:22;")
	deliver(publishing(t, 2222, "forge"), "forge 2222:22;wiki 2222:22;")
	files, _ := filepath.Glob(dir + "/compose/*.yaml")
	if text, _ := os.ReadFile(dir + "/compose/forge.yaml"); len(files) != 1 || !strings.Contains(string(text), `"2222:22/tcp"`) {
		t.Errorf("the files are %v, and forge's is:\n%s", files, text)
	}
	deliver(publishing(t, 222, "forge"), "forge 2222:22;wiki 2222:22;forge 222:22;")

	// Nothing is known of the modules before the first delivery, so nothing is removed.
	check(t, keeper(t, dir).RunHooks(t.Context()))
	_, err := os.Stat(dir + "/compose/forge.yaml")
	check(t, err)
}

func running(t *testing.T, k *Keeper) (until func(what string, condition func() bool)) {
	ctx, cancel := context.WithTimeout(t.Context(), time.Minute)
	var done sync.WaitGroup
	done.Go(func() { k.Run(ctx, func() {}) })
	t.Cleanup(func() {
		cancel()
		done.Wait()
	})
	return func(what string, condition func() bool) {
		t.Helper()
		if lab.Until(ctx, condition) != nil {
			t.Fatalf("gave up waiting until %s; the warning is %q", what, k.Warning())
		}
	}
}

func TestAFailingHookIsReportedAndTriedAgain(t *testing.T) {
	dir := t.TempDir()
	k := keeper(t, dir)
	check(t, os.WriteFile(dir+"/then", []byte(`test $1 = wiki || { printf 'port is\n\033[31mtaken'; exit 3; }`), 0o600))
	until := running(t, k)
	k.Deliver(publishing(t, 222, "forge", "wiki"))
	until("it is reported", func() bool {
		return strings.HasSuffix(k.Warning(), "failed for module forge, whose containers may still have their old ports: exit status 3: port is [31mtaken")
	})
	check(t, os.Remove(dir+"/then"))
	until("it is mended", func() bool { return k.Warning() == "" })
	if got := calls(dir); strings.Count(got, "wiki") != 1 || strings.Count(got, "forge") < 2 {
		t.Errorf("the calls are %q", got)
	}
}

func TestAHookThatHangsIsEnded(t *testing.T) {
	dir := t.TempDir()
	k := keeper(t, dir)
	k.hookLimit = 50 * time.Millisecond
	check(t, os.WriteFile(dir+"/then", []byte("sleep 600"), 0o600))
	k.Deliver(publishing(t, 222, "forge"))
	if err := k.RunHooks(t.Context()); !strings.Contains(fmt.Sprint(err), "did not end within 50ms") {
		t.Errorf("got %v", err)
	}
}

func TestTheSurveyFollowsListeners(t *testing.T) {
	k := New(Config{Dir: t.TempDir(), Log: slog.New(slog.DiscardHandler)})
	until := running(t, k)
	tcp, err := net.ListenTCP("tcp", net.TCPAddrFromAddrPort(netip.MustParseAddrPort("127.0.0.2:222")))
	check(t, err)
	udp, err := net.ListenUDP("udp", net.UDPAddrFromAddrPort(netip.MustParseAddrPort("[::1]:51820")))
	check(t, err)
	client, err := net.DialUDP("udp", nil, udp.LocalAddr().(*net.UDPAddr))
	check(t, err)
	defer func() { _, _ = udp.Close(), client.Close() }()
	want := []api.Listener{
		{Proto: packet.TCP, Address: netip.MustParseAddr("127.0.0.2"), Port: 222, Program: "workload.test"},
		{Proto: packet.UDP, Address: netip.IPv6Loopback(), Port: 51820, Program: "workload.test"},
	}
	until("both are seen", func() bool { return slices.Equal(k.Survey().Listeners, want) })
	check(t, tcp.Close())
	until("one is gone", func() bool { return slices.Equal(k.Survey().Listeners, want[1:]) })
}
