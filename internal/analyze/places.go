package analyze

import (
	"fmt"
	"slices"

	"sluice/internal/policy"
)

// Place is where a device stands among the zones.
type Place struct {
	Class    policy.Class `json:"class"`
	Bindings []Binding    `json:"bindings"`
	// Transit has the interfaces that lead to the rest of the fleet.
	Transit []string `json:"transit"`
	// Within has the zones of a host's declared addresses.
	Within []string `json:"within"`
}

// Binding is a zone with the interfaces that lead to it.
type Binding struct {
	Zone       string   `json:"zone"`
	Interfaces []string `json:"interfaces"`
}

// Placed is the devices and templates that stand in one place.
type Placed struct {
	Place
	Names []string
}

// Places gathers the devices by where they stand.
func (r *Revision) Places() (out []Placed) {
	index := map[string]int{}
	for _, alike := range r.kindsOf(policy.Sorted(r.Policy.Devices)) {
		place := r.placeOf(alike[0])
		key := fmt.Sprint(place)
		if _, ok := index[key]; !ok {
			index[key], out = len(out), append(out, Placed{Place: place})
		}
		for _, d := range alike {
			out[index[key]].Names = append(out[index[key]].Names, d.Name)
		}
	}
	for _, placed := range out {
		slices.Sort(placed.Names)
	}
	return out
}

func (r *Revision) placeOf(d *policy.Device) Place {
	place := Place{Class: d.Class}
	for _, z := range policy.Sorted(r.Policy.Zones) {
		if d.Binds(z) {
			place.Bindings = append(place.Bindings, Binding{z.Name, homes(d, z)})
		}
		if d.MayBeIn(z) && !d.Bounds.IsZero() {
			place.Within = append(place.Within, z.Name)
		}
	}
	for _, link := range d.Links {
		if link.Transit {
			place.Transit = append(place.Transit, string(link.Pattern))
		}
	}
	return place
}
