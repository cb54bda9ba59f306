package shorewall

import (
	"cmp"
	"errors"
	"fmt"
	"regexp"
	"slices"
	"strings"

	"sluice/internal/importer"
	"sluice/internal/packet"
)

// natFile describes a file whose entries go into a list.
func natFile(name string, list *[]importer.NAT, read func(row) error, columns ...string) file {
	return file{
		name: name, columns: columns, read: read, effect: always(importer.Permission),
		keep: func(o importer.Origin) { *list = append(*list, importer.NAT{Origin: o}) },
	}
}

func (c *config) readSourceNAT() {
	const matches = " ipsec mark user switch origdest probability"
	exempt := map[*[]importer.NAT][]importer.Flows{}
	read := func(r row) error { return c.sourceNAT(r, exempt) }
	c.readFile(natFile("masq", &c.out, func(r row) error { return read(asSNAT(r)) }, "interface source address proto dport|port"+matches))
	// Shorewall turns a masq file into the end of the snat file, and reads only that part this time.
	old := c.out
	c.out = nil
	clear(exempt)
	c.readFile(natFile("snat", &c.out, read, "action source dest proto dport|port"+matches, "action source dest proto dport|port sport"+matches))
	c.out = append(c.out, old...)
}

// asSNAT returns a row of the old masq file as one of the snat file.
func asSNAT(r row) row {
	dest, early := strings.CutPrefix(r.columns["interface"], "+")
	mark := map[bool]string{true: "+"}[early]
	action := "SNAT" + mark + "(" + r.columns["address"] + ")"
	switch address := r.columns["address"]; {
	case address == "NONAT":
		action = "CONTINUE" + mark
	case address == "" || address == "random" || address[0] == ':':
		action = "MASQUERADE" + mark + "(" + strings.TrimPrefix(address, ":") + ")"
	}
	return r.with("action", action).with("dest", dest)
}

// alias is the number of an interface's further address, which says only where Shorewall would add one.
var alias = regexp.MustCompile(`^\d*(:|$)`)

// egress reads a list of interfaces, and the addresses that may follow it.
func (c *config) egress(text string) (links importer.Where, addresses string, err error) {
	names, addresses, _ := strings.Cut(text, ":")
	if c.family == packet.IPv4 {
		addresses = alias.ReplaceAllString(addresses, "")
	}
	for name := range strings.SplitSeq(names, ",") {
		_, link, err := c.link(name)
		if err != nil {
			return nil, "", err
		}
		links = links.Union(importer.On(link, c.all()))
	}
	return links, addresses, nil
}

func (c *config) sourceNAT(r row, exempt map[*[]importer.NAT][]importer.Flows) (err error) {
	t := parseTarget(r.columns["action"])
	name, early := strings.CutSuffix(t.name, "+")
	list := map[bool]*[]importer.NAT{true: &c.early, false: &c.out}[early]
	n := importer.NAT{Origin: r.Origin, Type: importer.Masquerade}
	to := strings.NewReplacer(":random", "", "random", "", ":persistent", "").Replace(t.parameter)
	switch {
	case name == "CONTINUE" || name == "MASQUERADE" && to == "":
	case name == "SNAT" && (to == "detect" || to == "&"+r.columns["dest"]):
	case name == "SNAT":
		if n.To, err = importer.ParseTarget(to, c.family); err != nil {
			return err
		}
		n.Type = importer.SNAT
	default:
		return importer.Unsupported("do what "+r.columns["action"]+" does", "write MASQUERADE, or SNAT with one address")
	}
	if r.columns["origdest"]+r.columns["sport"] != "" {
		return importer.Unsupported("choose a source address by the source port or the original destination", "use the inside address and port")
	}
	var dest string
	if n.Egress, dest, err = c.egress(r.columns["dest"]); err != nil {
		return err
	}
	source := r.columns["source"]
	if name, rest, found := strings.Cut(source, "!"); found && name != "" {
		if _, _, unknown := c.link(name); unknown == nil {
			source = name + ":!" + rest
		}
	}
	flows, err := c.flows(r, source, dest)
	if err != nil {
		return err
	}
	*list = append(*list, importer.NAT{Origin: n.Origin})
	n.Remarks = nil
	for _, n.Flows = range flows {
		if !n.Dest.At(importer.Own).Equal(n.Dest.Addrs()) {
			return fmt.Errorf("%q is not a list of addresses; write those", dest)
		}
		if n.Source.At(importer.Own).IsZero() {
			c.Report(r.Pos, importer.Note, "the source is what arrives on %s, where Shorewall took the networks routed there; write those if the firewall sends from an address in them", source)
		}
		n.Dest.Where = n.Dest.Intersect(n.Egress)
		if name == "CONTINUE" {
			if n.Named() {
				return errors.New("an exception needs plain addresses; write them")
			}
			exempt[list] = append(exempt[list], n.Flows)
			continue
		}
		*list = append(*list, c.except(n, exempt[list])...)
	}
	return nil
}

func (c *config) readStaticNAT() {
	yes := func(text string) bool { return strings.EqualFold(text, "yes") }
	c.readFile(natFile("nat", &c.static, func(r row) (err error) {
		n := importer.NAT{Origin: r.Origin, Type: importer.Netmap}
		var errs [3]error
		n.External, errs[0] = importer.ParseTarget(r.columns["external"], c.family)
		n.To, errs[1] = importer.ParseTarget(r.columns["internal"], c.family)
		n.Egress, _, errs[2] = c.egress(r.columns["interface"])
		if err := cmp.Or(errs[:]...); err != nil {
			return err
		}
		if yes(r.columns["allints"]) {
			n.Egress = importer.On(packet.AnyInterface, c.all())
		}
		if yes(r.columns["local"]) {
			c.Report(r.Pos, importer.Permission, "%v", importer.Unsupported("translate the destination of the firewall's own connections", "have them use the inside address"))
		}
		if c.enabled("ADD_IP_ALIASES") {
			c.Report(r.Pos, importer.Note, "Sluice adds no addresses; add %s to the interface yourself", n.External.Addr())
		}
		c.static = append(c.static, n)
		return nil
	}, "external interface internal allints local"))
}

// readNetmap joins a line with the one before it if that is the other direction of the same mapping.
func (c *config) readNetmap() {
	c.readFile(natFile("netmap", &c.static, func(r row) error {
		n := importer.NAT{Origin: r.Origin, Type: importer.Netmap, Direction: map[string]string{"SNAT": "out", "DNAT": "in"}[r.columns["type"]]}
		var errs [3]error
		n.To, errs[0] = importer.ParsePrefix(unbracket.Replace(r.columns["net1"]), c.family)
		n.External, errs[1] = importer.ParsePrefix(unbracket.Replace(r.columns["net2"]), c.family)
		n.Egress, _, errs[2] = c.egress(r.columns["interface"])
		switch err := cmp.Or(errs[:]...); {
		case err != nil:
			return err
		case n.Direction == "" || n.To.Bits() != n.External.Bits() || r.columns["net3"]+r.columns["proto"] != "":
			return importer.Unsupported("map anything but all the traffic of two networks of one size", "write SNAT or DNAT, without further conditions")
		case n.Direction == "in":
			n.To, n.External = n.External, n.To
		}
		if len(c.static) > 0 {
			if last := &c.static[len(c.static)-1]; last.Direction != "" && last.Direction != n.Direction && last.To == n.To && last.External == n.External && last.Egress.Equal(n.Egress) {
				last.Direction, last.Remarks, last.Comment = "", slices.Concat(last.Remarks, n.Remarks), joinComments(last.Comment, n.Comment)
				return nil
			}
		}
		c.static = append(c.static, n)
		return nil
	}, "type net1 interface net2 net3 proto dport sport"))
}
