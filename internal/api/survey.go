package api

import (
	"net/netip"

	"sluice/internal/packet"
)

// Survey is what an agent sees on its machine that is not Sluice's. Every list is sorted.
type Survey struct {
	Firewalls []FoundFirewall `json:"firewalls,omitempty"`
	Listeners []Listener      `json:"listeners,omitempty"`
	Published []Published     `json:"published,omitempty"`
	// Omitted counts the listeners and published ports that were left out to keep the report small.
	Omitted int `json:"omitted,omitempty"`
}

// FoundFirewall is another firewall that is active on a machine.
type FoundFirewall struct {
	// Name is "ufw", "firewalld", "iptables", "iptables-legacy" or "nftables".
	Name string `json:"name"`
	// Openings counts the rules in it that are tagged as Sluice's.
	Openings int `json:"openings"`
	// Problems say why it may still refuse what a module's opening permits.
	Problems []string `json:"problems,omitempty"`
}

// Listener is a socket that waits for TCP connections or UDP datagrams.
type Listener struct {
	Proto packet.Proto `json:"protocol"`
	// Address is 0.0.0.0 for all of IPv4, and :: for all of IPv6 and, as a rule, of IPv4 too.
	Address netip.Addr `json:"address"`
	Port    uint16     `json:"port"`
	// Program is empty if the kernel holds the socket, or the agent may not see who does.
	Program string `json:"program,omitempty"`
	// Proxy says that the program is a container runtime's, which holds the port for a container.
	Proxy bool `json:"proxy,omitempty"`
}

// Published is a port that another program translates to somewhere else.
type Published struct {
	Proto packet.Proto `json:"protocol"`
	// Address is 0.0.0.0 or :: for every address of that family.
	Address netip.Addr   `json:"address"`
	Ports   packet.Range `json:"ports"`
	// To has port 0 if the port is kept.
	To netip.AddrPort `json:"to"`
	// Runtime is "docker", "podman" or "cni", or empty for a rule that is not a container runtime's.
	Runtime string `json:"runtime,omitempty"`
}
