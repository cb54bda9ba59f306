package ufw

import (
	"cmp"
	"strconv"
	"strings"

	"sluice/internal/addrset"
	"sluice/internal/importer"
	"sluice/internal/packet"
)

// translations reads the nat table, which only before.rules and after.rules can have.
func (r *ruleset) translations(arriving, leaving importer.Flows) (out []importer.NAT, err error) {
	for _, hook := range []string{"PREROUTING", "POSTROUTING", "INPUT", "OUTPUT"} {
		outcomes, err := r.walk("nat", hook, map[bool]importer.Flows{true: arriving, false: leaving}[hook == "PREROUTING"])
		if err != nil {
			return nil, err
		}
		var exempt []importer.Flows
		for _, o := range outcomes {
			err := cmp.Or(o.flaw, o.doubt)
			if o.options["--limit"]+o.options["--update"]+o.options["--hl-eq"]+o.options["--rt-type"] != "" || len(o.states) < len(allStates) && o.states[0] != "NEW" {
				err = importer.Unsupported("translate only some of the flows that match", "write an entry by addresses and ports")
			}
			var entries []importer.NAT
			switch {
			case err != nil:
			case o.target == "ACCEPT":
				exempt = append(exempt, o.Flows)
			default:
				entries, err = r.translation(hook, o, exempt)
			}
			if err != nil {
				effect := map[bool]importer.Effect{true: importer.Denial, false: importer.Permission}[o.target == "ACCEPT"]
				entries = []importer.NAT{{Origin: r.Omit(o.Origin, o.text, effect, err)}}
			}
			out = append(out, entries...)
		}
	}
	return out, nil
}

func (r *ruleset) translation(hook string, o outcome, exempt []importer.Flows) (_ []importer.NAT, err error) {
	n := importer.NAT{Origin: o.Origin, Flows: o.Flows}
	n.Comment = o.options["--comment"]
	to, port := o.options["--to"], ""
	switch hook + " " + o.target {
	case "POSTROUTING MASQUERADE":
		if n.Type = importer.Masquerade; to != "" {
			err = importer.Unsupported("choose the new source ports", "remove them")
		}
	case "POSTROUTING SNAT":
		n.Type = importer.SNAT
		n.To, err = importer.ParseTarget(to, r.family)
	case "PREROUTING DNAT":
		if i := strings.LastIndex(to, ":"); i >= 0 && (r.family == packet.IPv4 || strings.Contains(to, "]:")) {
			to, port = to[:i], to[i+1:]
		}
		n.To, err = importer.ParseTarget(to, r.family)
		if err == nil {
			n.Type, n.Target = importer.Forward, importer.Everywhere(addrset.OfPrefixes(n.To))
		}
	case "PREROUTING REDIRECT":
		n.Type, n.Target, port = importer.Redirect, importer.On(importer.Own, r.family.Part(addrset.All)), to
	default:
		err = importer.Unsupported("do what "+strconv.Quote(o.target)+" does in the nat table's "+hook, "write a nat entry")
	}
	if err == nil && port != "" {
		switch ports, bad := packet.ParsePorts(port); {
		case bad == nil && n.Type == importer.Forward && n.Services.Within(ports):
		case bad != nil || ports.First != ports.Last || ports.First == 0:
			err = importer.Unsupported("translate to the ports "+strconv.Quote(port), "write one port")
		default:
			n.Port = ports.First
		}
	}
	if err != nil {
		return nil, err
	}
	return n.Entries(exempt)
}
