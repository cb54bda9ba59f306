package nft

import (
	"maps"
	"math"
	"time"

	"golang.org/x/sys/unix"
)

// largeSet is the number of ranges from which a set is too slow to read whenever some table has changed.
const largeSet = 2000

// uncounted stands for the size of a set where the kernel does not give it.
const uncounted = math.MaxUint64

// auditor reads large sets in the background, so that nothing waits for that.
//
// The kernel's generation does not say which table changed. Its announcements would, but a listener
// makes every program's large loads several times slower, and costs a page of memory for each element.
type auditor struct {
	socket *socket
	// due names the sets that were taken on trust after a change to some table.
	due map[string]bool
	// running is nil between audits.
	running chan audit
	// rested is when the next may start: beside a table that never stops changing, audits take a tenth of the time.
	rested time.Time
}

type audit struct {
	// expected are the sets as they were known at the start, and found as they were read.
	expected, found map[string]*set
	rested          time.Time
}

// trust returns a set as it is known, and notes it for an audit. It returns nil if the set should be read now.
func (a *auditor) trust(known *Ruleset, name string, count uint64) *set {
	if known == nil {
		return nil
	}
	s := known.sets[name]
	if s == nil || s.len() < largeSet {
		return nil
	}
	// Kernels count ranges or their bounds, and may or may not count a missing or a spare end.
	if n := uint64(s.len()); count != uncounted && count != n && count != 2*n && count != 2*n-1 && count != 2*n+1 {
		return nil
	}
	a.due[name] = true
	return s
}

// step takes in an audit that has ended and starts one that is due. It returns the table as it is now known.
func (a *auditor) step(known *Ruleset) *Ruleset {
	select {
	case result := <-a.running:
		a.running, a.rested = nil, result.rested
		for name, expected := range result.expected {
			switch found := result.found[name]; {
			case known == nil:
			case found == nil || known.sets[name] != expected:
				a.due[name] = true // It failed, or Sluice itself changed the set meanwhile.
			case found.tangled || !found.equal(expected.contents):
				known = &Ruleset{sets: maps.Clone(known.sets), chains: known.chains, dormant: known.dormant}
				known.sets[name] = found
			}
		}
	default:
	}
	if a.running != nil || len(a.due) == 0 || known == nil || time.Now().Before(a.rested) {
		return known
	}
	expected := maps.Clone(known.sets)
	maps.DeleteFunc(expected, func(name string, _ *set) bool { return !a.due[name] })
	clear(a.due)
	a.running = make(chan audit, 1)
	go func(done chan<- audit) { done <- a.read(expected) }(a.running)
	return known
}

func (a *auditor) read(expected map[string]*set) audit {
	start, found := time.Now(), map[string]*set{}
	for name, s := range expected {
		into := &set{key: s.key, flags: s.flags}
		if a.socket.readElements(name, into, s) == nil {
			found[name] = into
		}
	}
	return audit{expected, found, time.Now().Add(9 * time.Since(start))}
}

func (a *auditor) close() error {
	if a.socket.closing.Store(true); a.running != nil {
		<-a.running
		a.running = nil
	}
	return unix.Close(a.socket.fd)
}
