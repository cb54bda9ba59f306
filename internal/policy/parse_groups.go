package policy

import (
	"fmt"
	"slices"
	"strconv"
	"strings"
	"time"

	"sluice/internal/addrset"
)

func (p *parser) readGroups(parts []node) {
	for _, def := range definitions("group", plainName, parts) {
		g := &Group{Named: def.named()}
		p.Groups[g.Name] = g
		o := def.value.object("group "+g.Name).only("type", "members", "refresh")
		g.Type = value(o.need("type", "static"), asGroupType)
		g.Refresh = value(o.get("refresh"), asRefresh)

		switch members := o.need("members", "[192.0.2.0/24]"); g.Type {
		case Static:
			// A group may be empty, unlike a match list: it then matches nothing.
			if len(members.items()) > 0 {
				g.Addrs = addrset.New(values(members, addrset.ParseRange)...)
			}
			if g.Refresh != 0 {
				o.get("refresh").fail("a static group is never refreshed; remove refresh")
			}
		case ASN:
			g.ASNs = slices.Compact(slices.Sorted(slices.Values(values(members, ParseASN))))
		}
	}
}

func asGroupType(text string) (GroupType, error) {
	if slices.Contains([]string{"dns", "feed", "devices"}, strings.ToLower(text)) {
		return "", unsupported(fmt.Sprintf("the group type %q", text), "list the addresses in a static group")
	}
	return oneOf("group type", Static, ASN)(text)
}

// ParseASN reads an AS number, with or without "AS" before it.
func ParseASN(text string) (uint32, error) {
	n, err := strconv.ParseUint(strings.TrimPrefix(strings.ToUpper(text), "AS"), 10, 32)
	if err != nil {
		return 0, fmt.Errorf("%q is not an AS number; write one like 64500 or AS64500", text)
	}
	if n == 0 {
		return 0, fmt.Errorf("%s marks address space that nobody announces; write a real AS number", text)
	}
	return uint32(n), nil
}

func asRefresh(text string) (time.Duration, error) {
	refresh, err := time.ParseDuration(strings.ToLower(text))
	if days, isDays := strings.CutSuffix(strings.ToLower(text), "d"); isDays {
		var n uint64
		n, err = strconv.ParseUint(days, 10, 16)
		refresh = time.Duration(n) * 24 * time.Hour
	}
	if err != nil || refresh < time.Second {
		return 0, fmt.Errorf("%q is not a time of at least a second; write one like 30m, 12h or 7d", text)
	}
	return refresh, nil
}
