package rollout

import (
	"slices"
	"sync"

	"sluice/internal/addrset"
	"sluice/internal/program"
)

// Phase says where a device stands in a rollout.
type Phase string

// The phases. A staged change takes a device through Closing, Holding and Opening.
const (
	Unenrolled Phase = "unenrolled"
	Unmanaged  Phase = "unmanaged" // Enrolled, but no longer in the policy. It keeps what it has.
	Applying   Phase = "applying"  // It has a program to confirm, and nobody waits for that.
	Closing    Phase = "closing"   // It has a program to confirm before held flows can open.
	Holding    Phase = "holding"   // It has confirmed, and holds flows back for other devices.
	Opening    Phase = "opening"   // It has only the lifting of holds left to confirm.
	Converged  Phase = "converged"
)

// Addresses returns all that are known to be the device's.
func (d Device) Addresses() addrset.Set { return d.Declared.Union(d.Reported) }

// own returns addresses that take in the device's own. None means unknown.
func (d Device) own() addrset.Set {
	if d.Reported.IsZero() {
		return d.Declared.Union(d.Bounds)
	}
	return d.Addresses()
}

// blurredIf takes the device to have every address that the policy allows it, as when none is known.
// That can only hold more, and it lets the machines of a template share their work and their program.
func (d Device) blurredIf(crowded bool) Device {
	if crowded && !d.Bounds.IsZero() {
		d.Reported = d.Bounds.Union(d.Reported)
	}
	return d
}

// Latest returns the last handout, if there is one.
func (d Device) Latest() (Handout, bool) {
	if len(d.Handed) == 0 {
		return Handout{}, false
	}
	return d.Handed[len(d.Handed)-1], true
}

// Floor returns the handout last confirmed, if there is one.
func (d Device) Floor() (Handout, bool) {
	if d.Confirmed == 0 {
		return Handout{}, false
	}
	return d.Handed[0], true
}

func (d Device) granted() *program.Program {
	latest, _ := d.Latest()
	return latest.Program
}

// Current reports whether the device has confirmed the program that it should be running now.
func (d Device) Current() bool {
	return d.Confirmed != 0 && len(d.Handed) == 1 && d.Next != nil && d.Handed[0].Program.Hash() == d.Next.Hash()
}

// counts reports whether other devices wait for this one.
func (d Device) counts() bool { return d.Enrolled && d.Target != nil && !d.Skipped }

// behind reports whether the device may be running other tables than its target's.
func (d Device) behind() bool {
	return d.Confirmed == 0 || d.Paused || slices.ContainsFunc(d.Handed, func(h Handout) bool {
		return mayWithdraw(h.Program, d.Target) || slices.ContainsFunc(program.Stages[:], func(s program.Stage) bool {
			return h.Program.Tables[s].Hash() != d.Target.Tables[s].Hash()
		})
	})
}

// Holding reports whether any device has a hold.
func (f *Fleet) Holding() bool {
	for _, d := range f.Devices {
		if d.Next != nil && d.Next.Holds() {
			return true
		}
	}
	return false
}

// Phases returns each device's phase.
func (f *Fleet) Phases() map[string]Phase {
	phases, staged := make(map[string]Phase, len(f.Devices)), f.Holding()
	for name, d := range f.Devices {
		switch {
		case !d.Enrolled:
			phases[name] = Unenrolled
		case d.Target == nil:
			phases[name] = Unmanaged
		case d.Current() && d.Next.Holds():
			phases[name] = Holding
		case d.Current():
			phases[name] = Converged
		case !d.behind() && d.Handed[0].Program.Holds():
			phases[name] = Opening
		case staged:
			phases[name] = Closing
		default:
			phases[name] = Applying
		}
	}
	return phases
}

// WaitingFor names the devices that have a program to confirm or a pause that others hold for, less the skipped ones.
func (f *Fleet) WaitingFor() []string {
	heldFor := sync.OnceValue(func() []string { return f.HeldFor(f.Names()...) })
	return slices.DeleteFunc(f.Names(), func(name string) bool {
		d := f.Devices[name]
		awaited := !d.Current()
		if !awaited && d.Paused {
			_, awaited = slices.BinarySearch(heldFor(), name)
		}
		return !awaited || !d.counts()
	})
}

// Converged reports whether every device that counts has confirmed its target.
func (f *Fleet) Converged() bool {
	for _, d := range f.Devices {
		if d.counts() && (!d.Current() || d.Next.Holds()) {
			return false
		}
	}
	return true
}

// Programs returns, by hash, every program that a device may be running or is about to be handed.
func (f *Fleet) Programs() map[string]*program.Program {
	programs := map[string]*program.Program{}
	for _, d := range f.Devices {
		if d.Next != nil {
			programs[d.Next.Hash()] = d.Next
		}
		for _, h := range d.Handed {
			programs[h.Program.Hash()] = h.Program
		}
	}
	return programs
}

// Awaited reports whether a device that is online has yet to confirm what it was handed.
func (f *Fleet) Awaited() bool {
	for _, d := range f.Devices {
		if latest, ok := d.Latest(); ok && d.Online && d.counts() && latest.Serial != d.Confirmed {
			return true
		}
	}
	return false
}

// HeldFor names the devices that some devices' holds are waiting for, less those that have confirmed
// since the holds were computed.
func (f *Fleet) HeldFor(holders ...string) (names []string) {
	seen := map[*string]bool{}
	for _, holder := range holders {
		if list := f.Devices[holder].HeldFor; len(list) > 0 && !seen[&list[0]] {
			seen[&list[0]], names = true, append(names, list...)
		}
	}
	slices.Sort(names)
	return slices.DeleteFunc(slices.Compact(names), func(other string) bool { return f.Devices[other].Current() && !f.Devices[other].Paused })
}
