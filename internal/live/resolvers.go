package live

import (
	"net/netip"
	"strings"
)

// Resolvers are DNS servers, in the order in which they are tried. As text, commas separate them.
type Resolvers []netip.AddrPort

// Strings returns each as host:port.
func (r Resolvers) Strings() (servers []string) {
	for _, server := range r {
		servers = append(servers, server.String())
	}
	return servers
}

// MarshalText implements encoding.TextMarshaler.
func (r Resolvers) MarshalText() ([]byte, error) { return []byte(strings.Join(r.Strings(), ",")), nil }

// UnmarshalText implements encoding.TextUnmarshaler.
func (r *Resolvers) UnmarshalText(text []byte) error {
	*r = nil
	for field := range strings.FieldsFuncSeq(string(text), func(c rune) bool { return c == ',' }) {
		server, err := netip.ParseAddrPort(field)
		if err != nil {
			return err
		}
		*r = append(*r, server)
	}
	return nil
}
