package server

import (
	"net/http"

	"sluice/internal/analyze"
	"sluice/internal/api"
	"sluice/internal/packet"
	"sluice/internal/policy"
)

// explain answers with the holds and the live members as they are now.
func (s *server) explain(q api.Inquiry) (answers api.Answers, err error) {
	st := s.current.Load()
	if st.revision == nil {
		return answers, errNoPolicy
	}
	devices := policy.Sorted(st.revision.Policy.Devices)
	if q.Device != "" {
		d, err := findDevice(st.revision, q.Device)
		if err != nil {
			return answers, err
		}
		devices = []*policy.Device{d}
	} else if q.From == policy.FW || q.To == policy.FW || q.In != "" || q.Out != "" {
		return answers, refuse(http.StatusUnprocessableEntity, "fw and interfaces differ from one device to the next; name one with --device")
	}

	members := s.groups.Groups().Members()
	for _, d := range devices {
		now := st.fleet.Devices[d.Name]
		e, err := st.revision.Explain(d, q.Question, analyze.Situation{Members: members, Addresses: now.Addresses(), Running: now.Next, HeldFor: st.fleet.HeldFor(d.Name)})
		if err != nil {
			return answers, refuse(http.StatusUnprocessableEntity, "%v", err)
		}
		// Unless it was named, a device is left out if the flow has no business there.
		if _, _, local := e.Flow.LocalEnd(); q.Device == "" && !concerns(d, e, local && !now.Addresses().IsZero()) {
			continue
		}
		switch {
		case !now.Enrolled:
			e.Caveat = "it is not enrolled, so it enforces nothing"
		case !now.Current():
			e.Caveat = "it has not confirmed this yet, and may be running an earlier program"
		case d.Resolver.IsValid() && len(e.LiveGroups) > 0:
			e.Caveat = "it resolves DNS groups itself, and may have other members than the server"
		}
		answers.Devices = append(answers.Devices, e)
	}
	return answers, nil
}

func concerns(d *policy.Device, e analyze.Explanation, atOneEnd bool) bool {
	binds := func(iface string) bool { return iface != string(packet.AnyInterface) && len(d.Link(iface).Zones) > 0 }
	return atOneEnd || d.Forwards() && (binds(e.Flow.In) || binds(e.Flow.Out) || e.Flow.In != e.Flow.Out)
}
