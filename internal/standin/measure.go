// Package standin measures a real server with a fleet of stand-in agents, all in this process.
package standin

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"net/http"
	"net/netip"
	"os"
	"os/exec"
	"path/filepath"
	"strconv"
	"strings"
	"sync"
	"sync/atomic"
	"syscall"
	"time"

	"golang.org/x/sync/errgroup"

	"sluice/internal/addrset"
	"sluice/internal/api"
	"sluice/internal/lab"
	"sluice/internal/policy"
)

// Result is what each phase cost.
type Result struct {
	// Enrol is from the first join until every agent has confirmed a program.
	Enrol Cost
	// Rollout is a subnet move that every agent must close and hold for, from apply until converged.
	Rollout Cost
	// Reconnect is from starting a server in place of one that was killed until every agent is back.
	Reconnect Cost
	// Generations and Programs are how many the rollout issued, and how many all the agents took.
	Generations, Programs int
	// FailedProbes counts the checks of contact that the server did not answer in time.
	FailedProbes int
	// ServerPeak is the most memory, in bytes, that either server process had resident.
	ServerPeak int64
}

// Cost is the time that a phase took, and the processor time of both sides in it.
type Cost struct{ Wall, ServerCPU, AgentsCPU time.Duration }

type tally struct{ online, programs, failedProbes atomic.Int64 }

const (
	port     = "7443"
	patience = 15 * time.Minute
)

func policyWith(staff, guest string) api.Proposal {
	return api.Proposal{Files: []policy.File{{Name: "fleet.yaml", Text: fmt.Sprintf(`
zones:
  hosts: {subnets: 10.128.0.0/9}
  staff: {subnets: [%s]}
  guest: {subnets: [%s]}
management: {source: "staff:10.1.0.10", service: ssh}
devices:
  host-*: {class: host, addresses: 10.128.0.0/9}
rules:
  - {action: accept, source: staff, dest: fw, service: [ssh, tcp/5432]}
  - {action: accept, source: guest, dest: fw, service: https}
  - {action: accept, source: fw, dest: all}
`, staff, guest)}}}
}

// run is one measurement.
type run struct {
	binary, dir string
	agents      int
	tally       tally
	server      *exec.Cmd
	admin       *api.Client
	result      Result
}

// Measure runs a server from a binary, with its data in an empty directory, on the loopback
// interface of this process's private network namespace. Both processes need a descriptor for each
// agent, and some 1,500 more.
func Measure(ctx context.Context, binary, dir string, agents int) (Result, error) {
	if !lab.Isolated() {
		return Result{}, errors.New("stand-in agents only run in a private network namespace")
	}
	r := &run{binary: binary, dir: dir, agents: agents}
	var fleet sync.WaitGroup
	defer fleet.Wait()
	ctx, cancel := context.WithTimeout(ctx, patience)
	defer cancel()
	defer r.kill()
	err := r.serve(ctx)
	if err == nil {
		_, err = api.Call[api.Plan](ctx, r.admin, http.MethodPost, "/v1/apply", policyWith("10.1.0.0/24, 10.1.1.0/24", "10.2.0.0/24"))
	}
	if err == nil {
		r.result.Enrol, err = r.time(func() error { return r.enrol(ctx, &fleet) })
	}
	if err == nil {
		r.result.Rollout, err = r.time(func() error { return r.rollOut(ctx) })
	}
	if err == nil {
		r.kill()
		err = lab.Until(ctx, func() bool { return r.tally.online.Load() == 0 })
	}
	if err == nil {
		r.result.Reconnect, err = r.time(func() error { return errors.Join(r.serve(ctx), r.settle(ctx)) })
	}
	r.result.FailedProbes = int(r.tally.failedProbes.Load())
	if r.kill(); err != nil {
		log, _ := os.ReadFile(filepath.Join(dir, "server.log")) // It only adds to the error.
		err = fmt.Errorf("%w, with %d agents online\n%s", err, r.tally.online.Load(), log[max(0, len(log)-2000):])
	}
	return r.result, err
}

func (r *run) serve(ctx context.Context) error {
	log, err := os.OpenFile(filepath.Join(r.dir, "server.log"), os.O_CREATE|os.O_WRONLY|os.O_APPEND, 0o600)
	if err != nil {
		return err
	}
	defer func() { _ = log.Close() }()
	cmd := exec.CommandContext(ctx, r.binary, "serve", "--data", r.dir, "--listen", ":"+port, "--asn-source", "none", "--resolver", "127.0.0.1")
	cmd.Stderr, cmd.SysProcAttr = log, &syscall.SysProcAttr{Pdeathsig: syscall.SIGKILL}
	if err := lab.Lastingly(cmd.Start); err != nil {
		return err
	}
	r.server = cmd
	return lab.Until(ctx, func() bool {
		var admin api.Context
		if data, err := os.ReadFile(filepath.Join(r.dir, "admin.json")); err != nil || json.Unmarshal(data, &admin) != nil {
			return false
		}
		if r.admin, err = admin.Client(); err == nil {
			_, err = api.Get[api.Progress](ctx, r.admin, "/v1/progress")
		}
		return err == nil
	})
}

func (r *run) kill() {
	if r.server != nil {
		status, _ := os.ReadFile(fmt.Sprintf("/proc/%d/status", r.server.Process.Pid)) // Without it, the peak is zero.
		if _, after, ok := strings.Cut(string(status), "VmHWM:"); ok {
			kib, _ := strconv.ParseInt(strings.Fields(after)[0], 10, 64) // The kernel writes a number.
			r.result.ServerPeak = max(r.result.ServerPeak, kib<<10)
		}
		_, _ = r.server.Process.Kill(), r.server.Wait() // It ends with that signal.
		r.server = nil
	}
}

// cpu returns the processor time that a process has used, which the kernel gives in hundredths of a second.
func cpu(pid int) (used time.Duration) {
	stat, _ := os.ReadFile(fmt.Sprintf("/proc/%d/stat", pid)) // A process that is not there has used none.
	if fields := strings.Fields(string(stat[strings.LastIndexByte(string(stat), ')')+1:])); len(fields) > 12 {
		for _, field := range fields[11:13] {
			ticks, _ := strconv.Atoi(field) // The kernel writes numbers.
			used += time.Duration(ticks) * 10 * time.Millisecond
		}
	}
	return used
}

func (r *run) time(phase func() error) (Cost, error) {
	serverCPU := func() time.Duration {
		if r.server == nil {
			return 0
		}
		return cpu(r.server.Process.Pid)
	}
	start, server, agents := time.Now(), serverCPU(), cpu(os.Getpid())
	err := phase()
	return Cost{time.Since(start).Round(time.Millisecond), serverCPU() - server, cpu(os.Getpid()) - agents}, err
}

func (r *run) enrol(ctx context.Context, fleet *sync.WaitGroup) error {
	token, err := invite(ctx, r.admin, "host-*", r.agents)
	if err != nil {
		return err
	}
	var joining errgroup.Group
	joining.SetLimit(250)
	for i := range r.agents {
		// One address of the server has too few ports on this side.
		a := &agent{server: fmt.Sprintf("127.0.0.%d:%s", 1+i%64, port), tally: &r.tally}
		a.report.Addresses = addrset.OfAddrs(netip.AddrFrom4([4]byte{10, 128 + byte(i>>15), byte(i >> 7), byte(i<<1) + 1}))
		joining.Go(func() error {
			err := a.join(ctx, token, fmt.Sprintf("host-%05d", i))
			if err == nil {
				fleet.Go(func() { a.run(ctx) })
			}
			return err
		})
	}
	if err := joining.Wait(); err != nil {
		return err
	}
	return r.settle(ctx)
}

// settle waits until every agent is online, and the server says that the fleet has converged.
func (r *run) settle(ctx context.Context) error {
	err := lab.Until(ctx, func() bool { return r.tally.online.Load() == int64(r.agents) })
	for p := (api.Progress{}); err == nil && !p.Converged; {
		p, err = api.Get[api.Progress](ctx, r.admin, fmt.Sprint("/v1/progress?wait=true&cursor=", p.Cursor))
	}
	return err
}

func (r *run) rollOut(ctx context.Context) error {
	before, err := api.Get[api.Progress](ctx, r.admin, "/v1/progress")
	if err != nil {
		return err
	}
	taken := r.tally.programs.Load()
	if _, err := api.Call[api.Plan](ctx, r.admin, http.MethodPost, "/v1/apply", policyWith("10.1.0.0/24", "10.2.0.0/24, 10.1.1.0/24")); err != nil {
		return err
	}
	if err := r.settle(ctx); err != nil {
		return err
	}
	after, err := api.Get[api.Progress](ctx, r.admin, "/v1/progress?cursor=1000000000")
	r.result.Generations, r.result.Programs = after.Generation-before.Generation, int(r.tally.programs.Load()-taken)
	return err
}
