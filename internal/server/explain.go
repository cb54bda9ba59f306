package server

import (
	"fmt"
	"net/http"

	"sluice/internal/analyze"
	"sluice/internal/api"
	"sluice/internal/packet"
	"sluice/internal/policy"
	"sluice/internal/program"
)

// explain answers with the holds, blocks and live members as they are now.
func (s *server) explain(q api.Inquiry) (trace api.Answers, err error) {
	st := s.current.Load()
	if st.revision == nil {
		return trace, errNoPolicy
	}
	members := s.groups.Groups().Members()
	switch {
	case q.Device != "":
		var d *policy.Device
		if d, err = findDevice(st.revision, q.Device); err != nil {
			return trace, err
		}
		trace.Devices = make([]analyze.Explanation, 1)
		trace.Devices[0], err = st.revision.Explain(d, q.Question, s.situation(st, q.Device, members))
		trace.Devices[0].Device = q.Device
	case q.From == policy.FW || q.To == policy.FW || q.In != "" || q.Out != "":
		return trace, refuse(http.StatusUnprocessableEntity, "fw and interfaces differ from one device to the next; name one with --device")
	default:
		var machines []analyze.Machine
		for _, name := range st.fleet.Names() {
			if d := st.revision.Policy.Match(name); d != nil {
				machines = append(machines, analyze.Machine{Name: name, Device: d, Situation: s.situation(st, name, members)})
			}
		}
		trace.Devices, err = st.revision.Trace(q.Question, machines)
	}
	if err != nil {
		return api.Answers{}, refuse(http.StatusUnprocessableEntity, "%v", err)
	}

	trace.Verdict, trace.Summary = packet.Accept, "No device refuses the flow."
	doubt := ""
	for i := range trace.Devices {
		e := &trace.Devices[i]
		e.Caveat = st.caveat(*e)
		switch {
		case trace.Verdict != packet.Accept || !st.fleet.Devices[e.Device].Enrolled:
		case e.Verdict != packet.Accept && !e.Perhaps:
			trace.Verdict, trace.Summary, doubt = e.Verdict, fmt.Sprintf("The flow ends at %s.", e.Device), ""
		case doubt == "" && e.Perhaps:
			doubt = fmt.Sprintf("The flow passes unless it crosses %s.", e.Device)
		case doubt == "" && e.Undecided:
			doubt = fmt.Sprintf("Sluice lets the flow pass, but another firewall on %s may not.", e.Device)
		}
	}
	if doubt != "" {
		trace.Summary = doubt
	}
	return trace, nil
}

func (s *server) situation(st *state, name string, members program.Members) analyze.Situation {
	d := st.fleet.Devices[name]
	now := analyze.Situation{Members: members, Addresses: d.Addresses(), Running: d.Next, HeldFor: st.awaitedBy(name), Paused: d.Paused}
	for _, b := range st.blocksOn(name, s.serverAddrs()) {
		now.Blocked = now.Blocked.Union(b.Addrs)
	}
	for _, f := range st.contacts[name].report.Survey.Firewalls {
		now.Firewalls = append(now.Firewalls, f.Name)
	}
	return now
}

// caveat says why a machine may be doing something else than it has been explained to.
func (st *state) caveat(e analyze.Explanation) string {
	switch now := st.fleet.Devices[e.Device]; {
	case !now.Enrolled:
		return "it is not enrolled, so it enforces nothing"
	case !now.Current():
		return "it has not confirmed this yet, and may be running an earlier program"
	case st.revision.Policy.Match(e.Device).Resolvers != nil && len(e.LiveGroups) > 0:
		return "it resolves DNS groups itself, and may have other members than the server"
	}
	for _, f := range st.contacts[e.Device].report.Survey.Firewalls {
		if e.FoundFirewall != "" && len(f.Problems) > 0 {
			return f.Problems[0]
		}
	}
	return ""
}
