package nft

import (
	"cmp"
	"errors"
	"fmt"
	"slices"
	"time"

	"golang.org/x/sys/unix"
)

// Kernel is the table in the network namespace in which Open was called. It is not safe for concurrent use.
type Kernel struct {
	socket *socket
	// known is what the table held at the given generation, or nil if there was none. While no program
	// has changed any table since, there is no need to read it again. Generation zero is never current.
	known      *Ruleset
	generation uint32
	// applied is what Apply last put there, and drift how the table was since seen to differ from it.
	applied *Ruleset
	drift   string
	auditor *auditor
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
	second, err := openSocket()
	if err != nil {
		return nil, errors.Join(err, unix.Close(s.fd))
	}
	return &Kernel{socket: s, auditor: &auditor{socket: second, due: map[string]bool{}}}, nil
}

// Close leaves the table as it is.
func (k *Kernel) Close() error { return errors.Join(k.auditor.close(), unix.Close(k.socket.fd)) }

// HasTable reports whether the table exists.
func (k *Kernel) HasTable() (bool, error) {
	_, exists, err := k.socket.tableFlags()
	return exists, err
}

// Preview returns what Apply would do.
func (k *Kernel) Preview(want *Ruleset) (Operations, error) {
	if err := k.refresh(want); err != nil {
		return Operations{}, err
	}
	ops := difference(k.known, want).operations()
	if k.applied == nil {
		k.known, k.generation = nil, 0 // It was read with an eye to want, which may never be applied.
	}
	return ops, nil
}

// Apply brings the table to a ruleset in one transaction that holds only the difference.
// If it fails, the rules are as they were.
func (k *Kernel) Apply(want *Ruleset) (Operations, error) {
	const patience = 3
	for races, refusals := 0, 0; ; {
		err := k.refresh(want)
		t := difference(k.known, want)
		if refusals == 2 && k.known != nil {
			// Not all that others can put in the table can be taken out piece by piece.
			t = difference(&Ruleset{dormant: true}, want)
		}
		if races >= patience {
			k.generation = 0 // Another table changes faster than this one can be read, so go ahead regardless.
		}
		if err == nil {
			err = k.commit(t)
		}
		switch {
		case err == nil:
			k.applied = want
			return t.operations(), nil
		case errors.Is(err, unix.ERESTART) && races < 2*patience:
			races++
			k.generation = 0
			continue
		}
		// The refusal may come of a large set that was taken on trust, or the batch may have committed after all.
		if k.known, k.generation = nil, 0; errors.Is(err, unix.ENOBUFS) {
			k.applied = nil // What is there now may be this process's own doing.
		}
		if refusals++; refusals > 2 || errors.Is(err, errTooLarge) {
			return Operations{}, fmt.Errorf("the kernel refused %w", err)
		}
	}
}

// Drift says what other programs have done to the table since it last said so, or nothing. Applying
// the last ruleset again undoes it. While no table changes, this costs one small request.
func (k *Kernel) Drift() (string, error) {
	if k.applied == nil {
		return "", nil
	}
	if err := k.refresh(k.applied); err != nil {
		return "", err
	}
	if audited := k.auditor.step(k.known); audited != k.known {
		k.learn(audited)
	}
	drift := k.drift
	k.drift = ""
	return drift, nil
}

// Remove deletes the table.
func (k *Kernel) Remove() error {
	k.known, k.generation, k.applied, k.drift = nil, 0, nil, ""
	var m messages
	m.begin(0)
	m.add(unix.NFT_MSG_DELTABLE, 0, "deleting table", TableName, func() {})
	m.end()
	if err := k.socket.exchange(&m, nil); !errors.Is(err, unix.ENOENT) {
		return err
	}
	return nil
}

// refresh reads the table again if any table has changed.
func (k *Kernel) refresh(want *Ruleset) error { return reading(func() error { return k.reread(want) }) }

// reading starts a read again if something was deleted between two of its dumps.
func reading(read func() error) (err error) {
	const patience = 10
	for range patience {
		if err = read(); !errors.Is(err, unix.ENOENT) {
			break
		}
	}
	return err
}

func (k *Kernel) reread(want *Ruleset) error {
	generation, err := k.socket.generation()
	if err != nil || generation == k.generation {
		return err
	}
	have, err := k.socket.read(cmp.Or(k.applied, want), want, func(name string, count uint64) *set {
		return k.auditor.trust(k.known, name, count)
	})
	if err != nil {
		return err
	}
	k.generation = generation
	k.learn(have)
	return nil
}

func (k *Kernel) learn(have *Ruleset) {
	if k.known = have; k.applied != nil {
		k.drift = cmp.Or(k.drift, difference(have, k.applied).damage(time.Now()))
	}
}

func (k *Kernel) commit(t *transaction) error {
	if t.operations().IsZero() {
		k.known = t.want
		return nil
	}
	// On some kernels, look-ups miss a set that is emptied and filled for as long as the commit takes.
	if slices.ContainsFunc(t.elements, func(e elementEdit) bool { return e.flush && e.added.len() >= unreadable }) {
		return k.commitByDetour(t, nil)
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
	batches, ok := m.within(room)
	if !ok {
		return k.commitByDetour(t, fmt.Errorf("a transaction of %d bytes, as the socket takes only %d; %w", len(m.data)-m.harmless, room, errTooLarge))
	}
	for _, batch := range batches {
		if err := k.socket.exchange(batch, nil); err != nil {
			return err
		}
	}
	if k.known = t.want; k.generation != 0 {
		k.generation += uint32(len(batches))
	}
	return nil
}
