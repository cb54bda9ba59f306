package bench

import (
	"bufio"
	"net/netip"
	"os"
	"slices"
	"strings"
	"time"

	"sluice/internal/lab"
)

// managed is a site whose router has an agent, with its server on a link of their own.
type managed struct {
	*site
	*lab.Fleet
	agent *lab.Process
	// commits has the time of each line in which the agent says that the kernel has committed a change of members.
	commits chan time.Time
}

const serverLink = "eth2"

func (t *trial) manage(w work) managed {
	s := t.newSite()
	control := s.own.Node("control").Set("ipv6/conf/default/disable_ipv6", "1")
	s.own.Link(control.Port("eth0", "10.3.0.2/24"), s.router.Port(serverLink, "10.3.0.1/24"))
	m := managed{site: s, Fleet: t.fleet(control), commits: make(chan time.Time, 100)}
	t.write(m.Fleet, w)
	t.serve(m.Fleet, "10.3.0.2:7443")
	t.sluice(m.Fleet, "apply", policyFile, "--yes")

	log, into, err := os.Pipe()
	t.check(err)
	defer func() { _ = into.Close() }()
	go func() {
		defer func() { _ = log.Close() }()
		for lines := bufio.NewScanner(log); lines.Scan(); {
			if strings.Contains(lines.Text(), "sets updated") && len(m.commits) < cap(m.commits) {
				m.commits <- time.Now()
			}
		}
	}()
	cmd := m.Command(t.ctx, "agent", "--state", "router", "--join", strings.TrimSpace(t.sluice(m.Fleet, "enroll", "router")))
	cmd.Stderr = into
	m.agent, err = s.router.Start(cmd)
	t.check(err)
	_, err = m.Await(t.ctx, lab.Settled(1))
	t.check(err)
	s.verify("Sluice's agent", w)
	return m
}

// edited returns the work with its last rule or prefix changed, differently for each number.
// Under it, the work's own probes and those of every other number come out wrong.
func (w work) edited(n int) work {
	w.rules, w.prefixes = slices.Clone(w.rules), slices.Clone(w.prefixes)
	if w.rules == nil {
		w.prefixes[len(w.prefixes)-1] = netip.PrefixFrom(ipv4(100<<24+uint32(n)<<9), 24)
	} else {
		last := &w.rules[len(w.rules)-1]
		last.to = netip.AddrPortFrom(last.to.Addr(), last.to.Port()-uint16(n)-1)
	}
	return w
}

// reloadTimes shows how long each peer takes over a change of one thing.
func (t *trial) reloadTimes(ours samples, w work, peers ...peer) map[string]samples {
	theirs := map[string]samples{}
	for _, p := range t.taking(peers...) {
		s := t.newPeerSite(p)
		if _, ok := s.run(w, p.load); ok {
			theirs[p.label] = t.repeat(func(i int) (float64, bool) { return s.run(w.edited(i), p.reload) })
			t.beside(ours, p.label+", reload", theirs[p.label], seconds)
		}
		s.close()
	}
	return theirs
}

func changeRule(t *trial) {
	w := manyRules(t.size)
	m := t.manage(w)
	var ours samples
	for i := range t.runs {
		t.pause(time.Second)
		t.write(m.Fleet, w.edited(i))
		ours = append(ours, t.timed(func() error {
			_, err := m.Run(t.ctx, "apply", policyFile, "--yes", "--wait")
			return err
		}))
		m.verify("Sluice's agent", w.edited(i))
	}
	m.close()
	t.show("Sluice, apply --wait", ours, seconds)
	theirs := t.reloadTimes(ours, w, nftByRule, nftBySet, shorewall, firewalld)
	t.atLeast("faster than Shorewall", theirs[shorewall.label].over(ours), 50, times)
}

func changeMember(t *trial) {
	w := manyPrefixes(t.size)
	m := t.manage(w)
	var ours, whole, wire samples
	for i := range t.runs {
		t.pause(time.Second)
		t.write(m.Fleet, w.edited(i))
		tap, start := t.tap(m.router, serverLink), time.Now()
		t.sluice(m.Fleet, "groups", "refresh", "listed")
		select {
		case committed := <-m.commits:
			arrived, bytes := tap.delivery(committed)
			ours, whole, wire = append(ours, committed.Sub(arrived).Seconds()), append(whole, committed.Sub(start).Seconds()), append(wire, float64(bytes))
		case <-time.After(time.Minute):
			t.insist(false, "the agent did not update its set")
		}
		m.verify("Sluice's agent", w.edited(i))
	}
	m.close()
	t.show("Sluice, from the agent's link to commit", ours, seconds)
	t.show("Sluice, from groups refresh to commit", whole, seconds)
	t.show("Sluice, on the wire", wire, octets)
	theirs := t.reloadTimes(ours, w, nftBySet)
	t.atLeast("faster than the reload by nft -f", theirs[nftBySet.label].over(ours), 40, times)
	t.atMost("on the wire", wire.median(), 1023, octets)
}

func idleAgent(t *trial) {
	const settling, window = 10 * time.Second, 5 * time.Second
	m := t.manage(manyPrefixes(t.size))
	t.pause(settling)
	var memory, cpu samples
	for range t.runs {
		before, start := t.usage(m.agent), time.Now()
		t.pause(window)
		after := t.usage(m.agent)
		memory, cpu = append(memory, float64(after.Resident)), append(cpu, float64(after.CPU-before.CPU)/float64(time.Since(start)))
	}
	mean := 0.0
	for _, share := range cpu {
		mean += share / float64(len(cpu))
	}
	t.show("resident memory", memory, mebibytes)
	t.show("share of a core, in "+window.String(), cpu, percent)
	t.atMost("resident memory, at its highest", slices.Max(memory), 50<<20, mebibytes)
	t.atMost("share of a core, over the whole time", mean, 0.005, percent)
}
