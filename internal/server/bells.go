package server

import (
	"slices"
	"sync"
)

// bells wakes a device's feeds only for the changes that concern it. With every feed waiting for
// every state, each of a fleet's confirmations would wake the whole fleet.
type bells struct {
	mu      sync.Mutex
	waiting map[string]chan struct{}
}

// next returns a channel that is closed at the next such change. Take it before reading the state.
func (b *bells) next(device string) <-chan struct{} {
	b.mu.Lock()
	defer b.mu.Unlock()
	if b.waiting == nil {
		b.waiting = map[string]chan struct{}{}
	}
	if b.waiting[device] == nil {
		b.waiting[device] = make(chan struct{})
	}
	return b.waiting[device]
}

// ring is called once a transition has been published.
func (b *bells) ring(t transition) {
	b.mu.Lock()
	defer b.mu.Unlock()
	all := t.before.revision != t.after.revision || !t.before.ledger.BlocksChanged.Equal(t.after.ledger.BlocksChanged)
	for name, bell := range b.waiting {
		if all || t.concerns(name) {
			close(bell)
			delete(b.waiting, name)
		}
	}
}

// concerns reports whether anything of a device's own has changed that its feeds read.
func (t transition) concerns(name string) bool {
	a, b := t.before.fleet.Devices[name], t.after.fleet.Devices[name]
	was, now := t.before.contacts[name], t.after.contacts[name]
	return a.Enrolled != b.Enrolled || !slices.Equal(a.Handed, b.Handed) || !a.Reported.Equal(b.Reported) || was.session != now.session || was.credential != now.credential
}
