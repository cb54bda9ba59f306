package nft

import (
	"errors"
	"fmt"

	"golang.org/x/sys/unix"
)

// WouldDropCounter counts the packets that pass only because the device is adopted.
const WouldDropCounter = "would-drop"

// Counter is one counter in the kernel. A rule of the program can have several.
type Counter struct {
	// Counts is the ID of the program's rule, or WouldDropCounter.
	Counts string
	// Place tells the counter from every other since the machine booted, but for an element that was deleted and added again.
	Place          string
	Packets, Bytes uint64
}

// Counters returns the counters of the last ruleset that have counted something.
func (k *Kernel) Counters() (counters []Counter, err error) {
	if k.applied == nil {
		return nil, nil
	}
	err = reading(func() (err error) {
		counters, err = k.counters()
		return err
	})
	return counters, err
}

func (k *Kernel) counters() (counters []Counter, err error) {
	counts := map[[2]string]string{}
	for name, c := range k.applied.chains {
		for _, r := range c.rules {
			for _, s := range r.stmts {
				if s.counts != "" {
					counts[[2]string{name, r.key}] = s.counts
				}
			}
		}
	}
	var table uint64
	if err := k.socket.dump(unix.NFT_MSG_GETTABLE, "", func(a attributes) { table = a.number(tableHandle) }); err != nil || table == 0 {
		return nil, err
	}
	err = k.socket.dump(unix.NFT_MSG_GETRULE, "", func(a attributes) {
		name := counts[[2]string{a.text(unix.NFTA_RULE_CHAIN), keyOf(a.text(unix.NFTA_RULE_USERDATA))}]
		for _, e := range a.get(unix.NFTA_RULE_EXPRESSIONS).all() {
			if data := e.get(unix.NFTA_EXPR_DATA); name != "" && e.text(unix.NFTA_EXPR_NAME) == "counter" && data.number(unix.NFTA_COUNTER_PACKETS) > 0 {
				place := fmt.Sprintf("%d/%d", table, a.number(unix.NFTA_RULE_HANDLE))
				counters = append(counters, Counter{name, place, data.number(unix.NFTA_COUNTER_PACKETS), data.number(unix.NFTA_COUNTER_BYTES)})
			}
		}
	})
	if err != nil {
		return nil, err
	}
	inMaps, err := k.elementCounters(table)
	return append(counters, inMaps...), err
}

// elementCounters returns the counters of the rules that are elements of maps.
func (k *Kernel) elementCounters(table uint64) (counters []Counter, err error) {
	handles := map[string]uint64{}
	err = k.socket.dump(unix.NFT_MSG_GETSET, "", func(a attributes) {
		if name := a.text(unix.NFTA_SET_NAME); k.applied.sets[name] != nil && k.applied.sets[name].counts {
			handles[name] = a.number(setHandle)
		}
	})
	seen := map[string]bool{} // A hash table that is growing may show an element twice.
	for name, handle := range handles {
		err = errors.Join(err, k.socket.eachElement(name, func(e attributes) {
			data := e.get(unix.NFTA_SET_ELEM_EXPR).get(unix.NFTA_EXPR_DATA)
			if data.number(unix.NFTA_COUNTER_PACKETS) == 0 {
				return
			}
			rule := keyOf(elementComment(e))
			if place := fmt.Sprintf("%d/%d/%x/%s", table, handle, elementKey(e), rule); !seen[place] {
				seen[place] = true
				counters = append(counters, Counter{rule, place, data.number(unix.NFTA_COUNTER_PACKETS), data.number(unix.NFTA_COUNTER_BYTES)})
			}
		}))
	}
	return counters, err
}
