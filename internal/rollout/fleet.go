// Package rollout decides what each device may run while a fleet changes over: close everywhere, then open.
//
// It is a state machine with no clock and no I/O. The caller reports events, calls Advance, stores
// the result, and only then hands out the new programs. docs/rollouts.md states the guarantee.
package rollout

import (
	"cmp"
	"maps"
	"slices"

	"sluice/internal/addrset"
	"sluice/internal/compile"
	"sluice/internal/program"
)

// Fleet is the whole state of a rollout. Methods replace slices and never write into them, so Clone is cheap.
type Fleet struct {
	Revision int
	// Generation counts the times that rules or zones were issued.
	Generation int
	Devices    map[string]Device
	// Moves are the subnet moves that some device has yet to confirm.
	Moves []Move
}

// Move is a subnet move, and the revision that made it.
type Move struct {
	compile.Move
	Revision int `json:"revision"`
}

// Device is what the rollout knows of one device.
type Device struct {
	// Target is what the newest revision asks for. It is nil for a device that has left the policy.
	Target *program.Program
	// Next is Target with its holds: what the device is handed when it is online.
	Next *program.Program
	// Handed is everything that the device may be running: the program that it last confirmed and all since.
	Handed []Handout
	// Serial numbers the handouts. Hashes cannot, since a rollback brings one back.
	Serial uint64
	// Confirmed is the serial last confirmed. While it is zero the device may be permitting anything.
	Confirmed uint64

	// Declared and Reported are the device's addresses, from the policy and from its agent.
	Declared, Reported addrset.Set
	// Bounds is where the policy says that its addresses lie.
	Bounds addrset.Set

	Enrolled, Online bool
	// Skipped leaves the device out of what others wait for, until it next connects.
	Skipped bool
	// Paused says that the machine has been told to filter nothing, whatever program it has confirmed.
	Paused bool
	// Ahead says that the device runs a program that this server never issued. It is handed nothing
	// until an operator applies a policy, since the server may be the one that is out of date.
	Ahead bool

	// HeldFor names the devices that Next's holds are waiting for. Devices may share one list.
	HeldFor []string
	// Coarse says that Next holds more than it must, because the exact hold was too costly.
	Coarse bool
}

// Handout is a program that was handed to a device.
type Handout struct {
	Serial               uint64
	Revision, Generation int
	Program              *program.Program
}

// Clone returns a fleet that can be changed without affecting f.
func (f *Fleet) Clone() *Fleet {
	clone := *f
	clone.Devices = make(map[string]Device, len(f.Devices))
	maps.Copy(clone.Devices, f.Devices)
	return &clone
}

// Names returns the devices' names in order.
func (f *Fleet) Names() []string { return slices.Sorted(maps.Keys(f.Devices)) }

func (f *Fleet) update(name string, change func(*Device)) {
	d := f.Devices[name]
	change(&d)
	f.Devices[name] = d
}

// Goal is what a revision asks of one device.
type Goal struct {
	Program           *program.Program
	Addresses, Bounds addrset.Set
}

// Revise makes a revision the newest. It may come at any point of a rollout.
func (f *Fleet) Revise(revision int, goals map[string]Goal, moves []compile.Move) {
	f.Revision = revision
	for name, d := range f.Devices {
		if _, kept := goals[name]; !kept && !d.Enrolled {
			delete(f.Devices, name)
		} else {
			f.update(name, func(d *Device) { d.Target = nil })
		}
	}
	for name, goal := range goals {
		f.update(name, func(d *Device) { d.Target, d.Declared, d.Bounds = goal.Program, goal.Addresses, goal.Bounds })
	}
	for _, m := range moves {
		f.Moves = append(slices.Clip(f.Moves), Move{m, revision})
	}
}

// Overrule lets the newest revision replace the programs that this server never issued.
func (f *Fleet) Overrule() {
	for name := range f.Devices {
		f.update(name, func(d *Device) { d.Ahead = false })
	}
}

// Enroll starts a device afresh, as a machine on which nothing is known to be filtered.
// What an earlier machine of that name was granted still stands, so that its holds do.
func (f *Fleet) Enroll(name string) {
	f.update(name, func(d *Device) {
		*d = Device{Target: d.Target, Next: d.Next, Handed: d.Handed, Serial: d.Serial, Declared: d.Declared, Bounds: d.Bounds, Enrolled: true}
	})
}

// Admit adds a machine of a template, to be enrolled next. Nothing new is issued, so the generation stays.
func (f *Fleet) Admit(name string, goal Goal) {
	f.update(name, func(d *Device) {
		d.Target, d.Next, d.Declared, d.Bounds = goal.Program, cmp.Or(d.Next, goal.Program), goal.Addresses, goal.Bounds
	})
}

// Retire forgets a machine, so that nothing waits for it. If the policy names its device, that stays, unenrolled.
func (f *Fleet) Retire(name string, named bool) {
	if d := f.Devices[name]; named {
		f.Devices[name] = Device{Target: d.Target, Next: d.Next, Serial: d.Serial, Declared: d.Declared, Bounds: d.Bounds}
	} else {
		delete(f.Devices, name)
	}
}

// Pause records whether a machine is paused.
func (f *Fleet) Pause(name string, paused bool) {
	f.update(name, func(d *Device) { d.Paused = paused })
}

// Connect records that a device is online, and the program that it has made its floor: none if serial is zero.
func (f *Fleet) Connect(name string, serial uint64, hash string) {
	f.update(name, func(d *Device) {
		d.Online, d.Skipped = true, false
		switch {
		case d.confirm(serial, hash), serial == 0 && d.Confirmed == 0:
		case serial < d.Confirmed:
			// The machine lost its state, or got an older copy back. It may be permitting anything,
			// but has been granted no more than before.
			d.Confirmed = 0
		case d.Confirmed == 0 && serial <= d.Serial && (len(d.Handed) == 0 || serial < d.Handed[0].Serial):
			// The same unknown program as last time.
		default:
			d.Handed, d.Confirmed, d.Serial, d.Ahead = nil, 0, max(d.Serial, serial), true
		}
	})
}

// Disconnect records that a device is offline. It is handed nothing more until it connects.
func (f *Fleet) Disconnect(name string) { f.update(name, func(d *Device) { d.Online = false }) }

// Locate records the addresses that a device's agent reports.
func (f *Fleet) Locate(name string, addrs addrset.Set) {
	f.update(name, func(d *Device) { d.Reported = addrs })
}

// Confirm records that a device runs a handout and will never run an earlier one.
// A confirmation that is late, or is for something never handed out, changes nothing.
func (f *Fleet) Confirm(name string, serial uint64, hash string) {
	f.update(name, func(d *Device) {
		if d.confirm(serial, hash) && d.Current() && !d.Paused {
			d.Skipped = false
		}
	})
}

func (d *Device) confirm(serial uint64, hash string) bool {
	i := slices.IndexFunc(d.Handed, func(h Handout) bool { return h.Serial == serial && h.Program.Hash() == hash })
	if i >= 0 {
		d.Handed, d.Confirmed = d.Handed[i:], serial
	}
	return i >= 0
}

// Retry hands a device its latest program again, under a new serial, after it has given up on that.
func (f *Fleet) Retry(name string) {
	f.update(name, func(d *Device) {
		if latest, ok := d.Latest(); ok {
			d.Serial++
			latest.Serial = d.Serial
			d.Handed = append(slices.Clip(d.Handed), latest)
		}
	})
}

// Waived names the skipped devices.
func (f *Fleet) Waived() []string {
	return slices.DeleteFunc(f.Names(), func(name string) bool { return !f.Devices[name].Skipped })
}

// Skip stops the others waiting for a device, and so waives the guarantee for flows that cross it.
func (f *Fleet) Skip(name string) { f.update(name, func(d *Device) { d.Skipped = true }) }

// Advance recomputes every hold, and hands each online device its next program if that changed.
func (f *Fleet) Advance(p *Planner) { f.advance(p, p.holds) }

// advance takes the holds from a function, so that the simulation can seed faults.
func (f *Fleet) advance(p *Planner, compute func(*Fleet) map[string]hold) {
	f.Moves = slices.DeleteFunc(slices.Clone(f.Moves), func(m Move) bool { return p.awaiting(f, m) == nil })
	holds, issued := compute(f), false
	for name, d := range f.Devices {
		if d.Target == nil {
			d.Next, d.HeldFor, d.Coarse = nil, nil, false
		} else {
			h := holds[name]
			next := cmp.Or(h.program, d.Target)
			issued = issued || d.Next == nil || d.Next.Shape() != next.Shape()
			d.Next, d.HeldFor, d.Coarse = next, h.waitingFor, h.coarse
		}
		f.Devices[name] = d
	}
	if issued {
		f.Generation++
	}
	for name, d := range f.Devices {
		if d.Online && !d.Ahead && d.Next != nil && (d.granted() == nil || d.granted().Hash() != d.Next.Hash()) {
			d.Serial++
			d.Handed = append(slices.Clip(d.Handed), Handout{d.Serial, f.Revision, f.Generation, d.Next})
			f.Devices[name] = d
		}
	}
}
