package main

import (
	"context"
	"encoding/json"
	"flag"
	"fmt"
	"maps"
	"math/rand/v2"
	"os"
	"slices"
	"strings"
	"sync"
	"syscall"
	"testing"
	"time"

	"sluice/internal/addrset"
	"sluice/internal/api"
	"sluice/internal/lab"
)

var (
	chaosSeeds  = flag.Int("chaos-seeds", 1, "how many runs TestChaos makes, each with a seed of its own")
	chaosRounds = flag.Int("chaos-rounds", 1, "how often each run goes through all the faults; at most 15")
)

// chaos is two replicas on PostgreSQL and two firewalls, with revisions and set changes flowing.
// The seed decides the faults, their order and their length; how they fall among the writes is up to the scheduler.
type chaos struct {
	*site
	rnd      *rand.Rand
	postgres *lab.Postgres
	replicas [2]*lab.Process
	watch    *watch

	// mu guards what the writers record.
	mu           sync.Mutex
	acknowledged map[int]string
	refreshes    int

	faults                       map[string]int
	refused, passed, whileOpened int
	repairs                      []time.Duration
}

// chaosPolicy moves the subnets back and forth. Edge alone refuses one address by a live group, whose other member keeps changing.
func chaosPolicy(n int) string {
	rules := strings.Replace(moveRules, "rules:\n", "groups: {bad: {type: asn, members: 64500}}\nrules:\n  - {action: reject, source: \"all:+bad\", dest: srv, devices: edge}\n", 1)
	return fmt.Sprintf("# %d\n", n) + []string{zones, movedZones}[n%2] + rules
}

func (c *chaos) writeMembers(n int) addrset.Set {
	other := fmt.Sprintf("198.18.%d.%d", n/256%256, n%256)
	must(0, c.Write("asn.csv", fmt.Sprintf("%[1]s,%[1]s,64500,X\n%[2]s,%[2]s,64500,X\n", bad, other)))
	return addrset.MustParse(bad, other)
}

func replicaName(i int) string { return []string{"server", "replica"}[i] }

func (c *chaos) startReplica(i int) {
	c.replicas[i] = must(c.Spawn(c.t.Context(), c.Control, replicaName(i), append([]string{
		"serve", "--data", replicaName(i), "--listen", fmt.Sprint("10.9.0.10:", 7443+i), "--db", c.postgres.URL("postgres"),
	}, ownSources...)...))
}

func (c *chaos) startAgent(n *lab.Node) {
	c.agent(n)
	c.until(n.Name+"'s agent has loaded its rules", func() bool {
		out, _ := c.RunOn(c.t.Context(), n, "status", "--local", "--json", "--state", n.Name)
		return strings.Contains(out, `"agent": true`)
	})
}

// write keeps applying revisions and changing the group, through either replica, until the context ends.
func (c *chaos) write(ctx context.Context, rnd *rand.Rand) {
	for n := 1; ctx.Err() == nil; n++ {
		limit, cancel := context.WithTimeout(ctx, 3*time.Second)
		through, text := c.Path(replicaName(rnd.IntN(2)), "admin.json"), chaosPolicy(n)
		must(0, c.Write("chaos.yaml", text))
		out, applyErr := c.Run(limit, "apply", "chaos.yaml", "--yes", "--json", "--context", through)
		c.writeMembers(n)
		_, refreshErr := c.Run(limit, "groups", "refresh", "bad", "--context", through)
		cancel()

		c.mu.Lock()
		if applyErr == nil {
			var plan api.Plan
			must(0, json.Unmarshal([]byte(out), &plan))
			if _, twice := c.acknowledged[plan.Revision]; twice {
				c.t.Errorf("revision %d was acknowledged twice", plan.Revision)
			}
			c.acknowledged[plan.Revision] = text
		}
		if refreshErr == nil {
			c.refreshes++
		}
		c.mu.Unlock()
		select {
		case <-ctx.Done():
		case <-time.After(time.Duration(rnd.IntN(1200)) * time.Millisecond):
		}
	}
}

// audit checks every probe since the last call.
func (c *chaos) audit(when string) {
	tallies := c.watch.take()
	for name := range strings.FieldsSeq(neverOpen + "member") {
		if c.refused += tallies[name].Failed; tallies[name].Passed() > 0 || tallies[name].Failed == 0 {
			c.t.Errorf("%s: %q leaked: %+v", when, name, tallies[name])
		}
	}
	if c.passed += tallies["both"].Passed(); tallies["both"].Failed > 0 {
		c.t.Errorf("%s: what every revision permits was interrupted: %+v", when, tallies["both"])
	}
}

// tamper is the only fault that may leak, from when it is made until the agent says that it is repaired.
func (c *chaos) tamper(n *lab.Node, script string) {
	c.audit("before tampering")
	repairs := func() int { return strings.Count(c.Log(n.Name), "drift repaired") }
	before := repairs()
	c.nft(n, script)
	start := time.Now()
	c.until(script+" is repaired", func() bool { return repairs() > before })
	c.repairs = append(c.repairs, time.Since(start))
	tallies := c.watch.take()
	for name := range strings.FieldsSeq(neverOpen + "member") {
		c.whileOpened += tallies[name].Passed()
	}
}

// fault starts something, and returns how to end it. Two that need the same part do not overlap.
type fault struct {
	kind, part string
	start      func() (end func())
}

func (c *chaos) allFaults() (faults []fault) {
	for i := range c.replicas {
		faults = append(faults, fault{"server killed", replicaName(i), func() func() {
			c.replicas[i].Kill()
			return func() { c.startReplica(i) }
		}}, fault{"server frozen", replicaName(i), func() func() {
			c.replicas[i].Signal(syscall.SIGSTOP)
			return func() { c.replicas[i].Signal(syscall.SIGCONT) }
		}})
	}
	for n, address := range map[*lab.Node]string{c.edge: "10.0.0.1", c.core: "10.9.0.1"} {
		faults = append(faults, fault{"agent killed", n.Name, func() func() {
			c.agents[n.Name].Kill()
			return func() { c.startAgent(n) }
		}}, fault{"partition", n.Name + "'s link", func() func() {
			c.nft(c.Control, fmt.Sprintf(`add table inet %[1]s; add chain inet %[1]s i { type filter hook input priority 0; }; add rule inet %[1]s i ip saddr %[2]s drop;
				add chain inet %[1]s o { type filter hook output priority 0; }; add rule inet %[1]s o ip daddr %[2]s drop`, n.Name, address))
			return func() { c.nft(c.Control, "delete table inet "+n.Name) }
		}}, fault{"tampering", n.Name, func() func() {
			scripts := []string{"flush ruleset", "insert rule inet sluice forward accept", "add table inet sluice { flags dormant; }"}
			if n == c.edge {
				scripts = append(scripts, "delete element inet sluice group_bad_v4 { "+bad+" }")
			}
			c.tamper(n, scripts[c.rnd.IntN(len(scripts))])
			return func() {}
		}})
	}
	faults = append(faults, fault{"PostgreSQL killed", "postgres", func() func() {
		c.postgres.Kill()
		return func() { c.check(c.postgres.Start(c.t.Context())) }
	}})
	slices.SortFunc(faults, func(a, b fault) int { return strings.Compare(a.kind+a.part, b.kind+b.part) })
	return faults
}

func (c *chaos) breakThings() {
	ends := map[string]func(){}
	end := func(part string) {
		if f := ends[part]; f != nil {
			delete(ends, part)
			f()
		}
	}
	for range *chaosRounds {
		faults := c.allFaults()
		c.rnd.Shuffle(len(faults), func(i, j int) { faults[i], faults[j] = faults[j], faults[i] })
		for _, f := range faults {
			end(f.part)
			c.faults[f.kind]++
			ends[f.part] = f.start()
			// Most faults are short, and some outlast a replica's lease.
			time.Sleep(time.Duration(c.rnd.ExpFloat64()*1000)*time.Millisecond%(7*time.Second) + 300*time.Millisecond)
			for _, part := range slices.Sorted(maps.Keys(ends)) {
				if c.rnd.IntN(4) > 0 {
					end(part)
				}
			}
		}
	}
	for _, part := range slices.Sorted(maps.Keys(ends)) {
		end(part)
	}
}

func TestChaos(t *testing.T) {
	for seed := range uint64(*chaosSeeds) {
		t.Run(fmt.Sprint("seed ", seed), func(t *testing.T) {
			c := &chaos{site: newSite(t), rnd: rand.New(rand.NewPCG(seed, 1)), acknowledged: map[int]string{}, faults: map[string]int{}}
			dir := must(os.MkdirTemp("", "pg")) // The test's own is too long for a socket.
			t.Cleanup(func() { _ = os.RemoveAll(dir) })
			c.postgres = must(lab.NewPostgres(t.Context(), dir))
			t.Cleanup(c.postgres.Kill)
			c.check(c.postgres.Start(t.Context()))
			c.writeMembers(0)
			for i := range c.replicas {
				c.startReplica(i)
				c.until("the replica answers", func() bool {
					_, err := c.Run(t.Context(), "status", "--context", c.Path(replicaName(i), "admin.json"))
					return err == nil
				})
			}
			c.apply(chaosPolicy(0))
			c.agent(c.edge, c.core)
			c.await(lab.Settled(2))
			c.watch = c.watchMove()
			c.watch.add("member", c.office, bad, "10.4.0.10:80")

			start := time.Now()
			writing, stop := context.WithCancel(t.Context())
			var writer sync.WaitGroup
			defer writer.Wait()
			defer stop()
			writer.Go(func() { c.write(writing, rand.New(rand.NewPCG(seed, 2))) })
			c.breakThings()
			c.until("writes succeed again", func() bool {
				c.mu.Lock()
				defer c.mu.Unlock()
				return len(c.acknowledged) > 0 && c.refreshes > 0
			})
			stop()
			writer.Wait()
			c.verify(time.Since(start))
		})
	}
}

// verify is for when the faults and the writes have ended.
func (c *chaos) verify(length time.Duration) {
	healed, members := time.Now(), c.writeMembers(0)
	var status api.Status
	c.until("the fleet has converged", func() bool {
		_, err := c.Run(c.t.Context(), "groups", "refresh", "bad")
		if err == nil {
			status, err = c.Status(c.t.Context())
		}
		return err == nil && lab.Settled(2)(status) && c.members(c.edge, "bad").Equal(members)
	})
	converged := time.Since(healed)
	for revision, text := range c.acknowledged {
		if c.run("export", fmt.Sprint(revision)) != text {
			c.t.Errorf("revision %d is not what was acknowledged", revision)
		}
	}
	c.audit("by the end")
	if strings.Contains(c.run("export"), movedZones) {
		c.watch.expect("with the subnets moved", "both new", neverOpen+"member old")
	} else {
		c.watch.expect("with the subnets back", "both old", neverOpen+"member new")
	}
	if log := c.Log("replica"); strings.Contains(log, "DATA RACE") {
		c.t.Error(log)
	}
	c.t.Logf("%v with the faults %v: %d revisions acknowledged and kept, %d generations, %d set changes; %d probes refused and %d passed as they must, "+
		"%d leaked during tampering; the slowest repair took %v; converged %v after the last fault",
		length.Round(time.Second), c.faults, len(c.acknowledged), status.Generation, c.refreshes, c.refused, c.passed,
		c.whileOpened, slices.Max(c.repairs).Round(time.Millisecond), converged.Round(100*time.Millisecond))
}
