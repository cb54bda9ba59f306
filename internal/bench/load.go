package bench

import (
	"fmt"
	"time"

	"sluice/internal/lab"
)

func (t *trial) write(f *lab.Fleet, w work) {
	for name, text := range w.sluiceFiles() {
		t.check(f.Write(name, text))
	}
}

// applyLocal loads work on a new site, and returns how long the process took.
func (t *trial) applyLocal(w work) (*site, float64) {
	s := t.newSite()
	f := t.fleet(s.router)
	t.write(f, w)
	took := t.timed(func() error {
		_, err := f.Run(t.ctx, "apply", policyFile, "--local", "--device", "router", "--state", "state", "--yes", "--asn-source", "no-table", "--resolver", "127.0.0.1:1")
		return err
	})
	s.verify("Sluice", w)
	return s, took
}

// loadTimes shows how long each contender takes to load work on a machine with no rules.
func (t *trial) loadTimes(w work, peers ...peer) (ours samples, theirs map[string]samples) {
	for range t.runs {
		s, took := t.applyLocal(w)
		ours = append(ours, took)
		s.close()
	}
	t.show("Sluice, apply --local", ours, seconds)
	theirs = map[string]samples{}
	for _, p := range t.taking(peers...) {
		theirs[p.label] = t.repeat(func(int) (float64, bool) {
			s := t.newPeerSite(p)
			defer s.close()
			return s.run(w, p.load)
		})
		t.beside(ours, p.label, theirs[p.label], seconds)
	}
	return ours, theirs
}

func loadRules(t *trial) {
	ours, theirs := t.loadTimes(manyRules(t.size), nftByRule, nftBySet, shorewall, firewalld)
	t.atLeast("faster than Shorewall", theirs[shorewall.label].over(ours), 20, times)
}

func loadPrefixes(t *trial) {
	ours, theirs := t.loadTimes(manyPrefixes(t.size), nftBySet, firewalld)
	t.atLeast("faster than nft -f", theirs[nftBySet.label].over(ours), 1.5, times)
}

// packetRate has the contenders take turns, so that a change in the machine's speed meets them all.
func packetRate(t *trial) {
	type contender struct {
		*site
		label string
		work  work
		rates samples
	}
	var all []*contender
	few, many := manyRules(10), manyRules(t.size)
	enter := func(s *site, label string, w work) *contender {
		all = append(all, &contender{site: s, label: fmt.Sprintf("%s, %d rules", label, len(w.rules)), work: w})
		return all[len(all)-1]
	}
	sluice := func(w work) *contender {
		s, _ := t.applyLocal(w)
		return enter(s, "Sluice", w)
	}
	long, short, slow := sluice(many), sluice(few), new(contender)
	for _, p := range t.taking(nftByRule, nftBySet, shorewall, firewalld) {
		for _, w := range []work{few, many} {
			s := t.newPeerSite(p)
			if _, ok := s.run(w, p.load); !ok {
				continue
			}
			if c := enter(s.site, p.label, w); p.name == shorewall.name && len(w.rules) == t.size {
				slow = c
			}
		}
	}
	for range 2*t.runs - 1 {
		for _, c := range all {
			passing, _ := c.work.probes()
			sent, arrived, took := c.send(passing, 200*time.Millisecond)
			t.insist(arrived >= sent-sent/100, "%s: only %d of %d packets arrived", c.label, arrived, sent)
			c.rates = append(c.rates, float64(min(arrived, sent))/took.Seconds())
		}
	}
	t.show(long.label, long.rates, perSecond)
	for _, c := range all[1:] {
		t.beside(long.rates, c.label, c.rates, perSecond)
	}
	t.atLeast("of its own rate with 10 rules", long.rates.over(short.rates), 0.8, times)
	t.atLeast("faster than Shorewall", long.rates.over(slow.rates), 25, times)
}
