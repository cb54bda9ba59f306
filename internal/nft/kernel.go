package nft

import (
	"errors"
	"fmt"
	"maps"

	"golang.org/x/sys/unix"
)

// Kernel is the table in the network namespace in which Open was called. It is not safe for concurrent use.
type Kernel struct {
	socket *socket
	// known is what the table held at the given generation. While no program has changed any table
	// since, there is no need to read it again.
	known      *Ruleset
	generation uint32
}

// Open connects to nftables.
func Open() (*Kernel, error) {
	s, err := openSocket()
	if err != nil {
		return nil, err
	}
	if _, err := s.generation(); errors.Is(err, unix.EPERM) {
		return nil, errors.Join(errors.New("changing the firewall needs CAP_NET_ADMIN; run this as root"), unix.Close(s.fd))
	}
	return &Kernel{socket: s}, nil
}

// Close leaves the table as it is.
func (k *Kernel) Close() error { return unix.Close(k.socket.fd) }

// HasTable reports whether the table exists.
func (k *Kernel) HasTable() (bool, error) {
	_, exists, err := k.socket.tableFlags()
	return exists, err
}

// Preview returns what Apply would do.
func (k *Kernel) Preview(want *Ruleset) (Operations, error) {
	t, err := k.plan(want)
	if err != nil {
		return Operations{}, err
	}
	return t.operations(), nil
}

// Apply brings the table to a ruleset in one transaction that holds only the difference.
// If it fails, the rules are as they were.
func (k *Kernel) Apply(want *Ruleset) (ops Operations, err error) {
	// Another program may change its own tables between reading and writing; the kernel then says so.
	for range 10 {
		var t *transaction
		if t, err = k.plan(want); err == nil {
			ops, err = t.operations(), k.commit(t)
		}
		if err == nil {
			return ops, nil
		}
		if k.known = nil; !errors.Is(err, unix.ERESTART) && !errors.Is(err, unix.ENOBUFS) {
			break
		}
	}
	return Operations{}, fmt.Errorf("the kernel refused %w", err)
}

// Remove deletes the table.
func (k *Kernel) Remove() error {
	k.known = nil
	var m messages
	m.begin(0)
	m.add(unix.NFT_MSG_DELTABLE, 0, "deleting table", TableName, func() {})
	m.end()
	if err := k.socket.exchange(&m, nil); !errors.Is(err, unix.ENOENT) {
		return err
	}
	return nil
}

func (k *Kernel) plan(want *Ruleset) (*transaction, error) {
	generation, err := k.socket.generation()
	if err != nil {
		return nil, err
	}
	have := k.known
	if have == nil || generation != k.generation {
		k.known = nil
		if have, err = k.socket.read(want); err != nil {
			return nil, err
		}
	}
	k.generation = generation
	return difference(have, want), nil
}

func (k *Kernel) commit(t *transaction) error {
	if t.operations().IsZero() {
		k.known = t.want
		return nil
	}
	var m messages
	m.begin(k.generation)
	err := m.encode(t, func(chain string) ([]uint64, error) {
		handles, err := k.socket.handles(chain)
		if err == nil && len(handles) != len(t.have.chains[chain].rules) {
			err = fmt.Errorf("a change to chain %s, which keeps changing: %w", chain, unix.ERESTART)
		}
		return handles, err
	})
	if err != nil {
		return err
	}
	m.end()

	room, err := k.socket.room(len(m.data))
	if err != nil {
		return err
	}
	if len(m.data) > room {
		return k.commitInParts(t, len(m.data), room)
	}
	if err := k.socket.exchange(&m, nil); err != nil {
		return err
	}
	k.known, k.generation = t.want, k.generation+1
	return nil
}

// commitInParts fills new sets a part at a time while no rule refers to them, and then switches over in one step.
func (k *Kernel) commitInParts(t *transaction, size, room int) error {
	const bytesPerElement = 80
	have, filled := t.have, false
	if t.makeTable {
		have = nil
	}
	for _, name := range t.newSets {
		whole := t.want.sets[name]
		if whole.is(unix.NFT_SET_MAP) || t.deleteTable {
			continue
		}
		for n := 0; n < len(whole.elements); filled = true {
			n = min(n+room/bytesPerElement, len(whole.elements))
			next := newRuleset()
			if have != nil {
				next = &Ruleset{sets: maps.Clone(have.sets), chains: have.chains}
			}
			next.sets[name] = &set{key: whole.key, flags: whole.flags, elements: whole.elements[:n]}
			if err := k.commit(difference(have, next)); err != nil {
				return err
			}
			have = next
		}
	}
	if !filled {
		return fmt.Errorf("a transaction of %d bytes, as the socket takes only %d; raise net.core.wmem_max, or run outside a user namespace", size, room)
	}
	return k.commit(difference(have, t.want))
}
