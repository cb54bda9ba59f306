package bench

import (
	"fmt"
	"math/rand/v2"
	"strings"
)

// campus is a large site: firewalls that each have four zones behind them, and hosts in those zones.
type campus struct {
	rules, zones, devices int
	// edited gives one rule another port, and moved has a subnet in another zone, behind another firewall.
	edited, moved bool
}

const zonesPerFirewall = 4

func (c campus) firewalls() int { return c.zones / zonesPerFirewall }

func (c campus) deviceName(i int) string {
	if i < c.firewalls() {
		return fmt.Sprint("fw", i)
	}
	return fmt.Sprint("host", i)
}

// subnet returns the first three octets of one of a zone's two subnets.
func subnet(zone, which int) string { return fmt.Sprintf("10.%d.%d", 1+zone/100, zone%100*2+which) }

// policy returns the text. The rules do not depend on the number of devices.
func (c campus) policy() string {
	var out strings.Builder
	line := func(format string, args ...any) { fmt.Fprintf(&out, format+"\n", args...) }
	line("zones:\n  net: {default: true}")
	for z := range c.zones {
		subnets := fmt.Sprintf(`%s.0/24, "2001:db8:%x::/48"`, subnet(z, 0), z)
		if !c.moved || z != 0 {
			subnets += ", " + subnet(z, 1) + ".0/24"
		}
		if c.moved && z == c.zones-1 {
			subnets += ", " + subnet(0, 1) + ".0/24"
		}
		line("  z%d: {subnets: [%s]}", z, subnets)
	}
	const groups, sides = 50, 5
	line("groups:")
	for g := range groups {
		line("  g%d: {type: feed, members: %s}", g, listFile)
	}
	line("management: {source: z1, service: ssh}\ndevices:")
	for i := range c.devices {
		if z := i * zonesPerFirewall; i < c.firewalls() {
			line("  %s: {class: firewall, transit: eth0, labels: {side: s%d}, bindings: {z%d: eth1, z%d: eth2, z%d: eth3, z%d: eth4}}", c.deviceName(i), i%sides, z, z+1, z+2, z+3)
		} else {
			line("  %s: {class: host, labels: {side: s%d}, addresses: %s.%d}", c.deviceName(i), i%sides, subnet(i%c.zones, 0), 2+i/c.zones)
		}
	}

	random := rand.New(rand.NewPCG(3, 3))
	end := func() string {
		switch z, kind := random.IntN(c.zones), random.IntN(20); {
		case kind == 0:
			return fmt.Sprintf(`"net:+g%d"`, random.IntN(groups))
		case kind < 6:
			return fmt.Sprintf(`"z%d:%s.%d"`, z, subnet(z, 0), 1+random.IntN(250))
		default:
			return fmt.Sprint("z", z)
		}
	}
	line("rules:")
	for i := range c.rules {
		action, source, dest, port, scope := "accept", end(), end(), 1024+random.IntN(2000), ""
		if random.IntN(10) == 0 {
			action = "drop"
		}
		if random.IntN(10) == 0 {
			scope = fmt.Sprintf(", devices: side=s%d", random.IntN(sides))
		}
		if i == c.rules/2 {
			if action, source, dest, scope = "accept", "z2", fmt.Sprint("z", c.zones-2), ""; c.edited {
				port = 9999
			}
		}
		line("  - {action: %s, source: %s, dest: %s, service: %s/%d%s}", action, source, dest, []string{"tcp", "tcp", "udp"}[random.IntN(3)], port, scope)
	}
	line("policies:\n  - {source: fw, dest: all, action: accept}")
	return out.String()
}
