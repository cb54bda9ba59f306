package shorewall

import (
	"cmp"
	"fmt"
	"strings"

	"sluice/internal/importer"
	"sluice/internal/packet"
)

// tunnelTraffic returns what a type of tunnel accepts from its gateway and to it, as "protocol dport sport".
func tunnelTraffic(kind string) (in, out []string, err error) {
	parts := append(strings.Split(strings.ToLower(kind), ":"), "", "")
	switch name := parts[0]; name {
	case "ipsec", "ipsecnat":
		in = []string{"50", map[string]string{"ipsec": "udp 500", "ipsecnat": "udp 500,4500"}[name]}
		if parts[1] == "ah" {
			in = append(in, "51")
		}
	case "ipip", "gre", "6to4", "6in4":
		in = []string{map[string]string{"ipip": "4", "gre": "47", "6to4": "41", "6in4": "41"}[name]}
	case "pptpclient":
		return []string{"47"}, []string{"47", "tcp 1723"}, nil
	case "pptpserver":
		return []string{"47", "tcp 1723"}, []string{"47"}, nil
	case "tinc":
		in = []string{"udp,tcp 655"}
	case "l2tp":
		in = []string{"udp 1701 1701"}
	case "generic":
		in = []string{cmp.Or(parts[1], "udp") + " " + parts[2]}
	case "openvpn", "openvpnclient", "openvpnserver":
		proto, port := cmp.Or(parts[1], "udp"), cmp.Or(parts[2], "1194")
		if proto != "udp" && proto != "tcp" {
			proto, port = "udp", proto
		}
		to, from := []string{proto + " " + port}, []string{proto + " - " + port}
		if name == "openvpnclient" {
			return from, to, nil
		} else if in = to; name == "openvpnserver" {
			return to, from, nil
		}
	default:
		return nil, nil, fmt.Errorf("%q is not a type of tunnel; write generic:PROTOCOL:PORT", kind)
	}
	return in, in, nil
}

func (c *config) readTunnels() {
	c.readFile(file{
		name: "tunnels", columns: []string{"type zone gateway|gateways gateway_zone|gateway_zones"}, effect: always(importer.Permission),
		keep: func(o importer.Origin) { c.rules = append(c.rules, step{Rule: importer.Rule{Origin: o}}) },
		read: func(r row) error {
			in, out, err := tunnelTraffic(r.columns["type"])
			if err != nil {
				return err
			}
			zones := []string{r.columns["zone"]}
			if strings.HasPrefix(strings.ToLower(r.columns["type"]), "ipsec") {
				zones = append(zones, items(r.columns["gateway_zone"])...)
			}
			r.Comment = joinComments(r.Comment, r.columns["type"]+" tunnel")
			l := &ruleLine{config: c, line: r.line}
			for _, name := range zones {
				gateway := strings.TrimSuffix(name+":"+r.columns["gateway"], ":")
				if err := cmp.Or(l.tunnel(r, gateway, c.fw.name, in), l.tunnel(r, c.fw.name, gateway, out)); err != nil {
					return err
				}
			}
			if len(l.steps) > 0 {
				l.steps[0].Remarks = r.Remarks
			}
			c.rules = append(c.rules, l.steps...)
			return nil
		},
	})
}

func (l *ruleLine) tunnel(r row, source, dest string, traffic []string) error {
	for _, r.text = range traffic {
		accept, err := r.split("proto dport sport")
		if err != nil {
			return err
		}
		if err := l.filter(accept.with("source", source).with("dest", dest), target{}, call{}, packet.Accept); err != nil {
			return err
		}
	}
	return nil
}
