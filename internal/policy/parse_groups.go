package policy

import (
	"errors"
	"fmt"
	"net/url"
	"regexp"
	"slices"
	"strconv"
	"strings"
	"time"

	"sluice/internal/addrset"
	"sluice/internal/live"
)

func (p *parser) readGroups(parts []node) {
	for _, def := range definitions("group", plainName, parts) {
		g := &Group{Named: def.named()}
		p.Groups[g.Name] = g
		o := def.value.object("group " + g.Name)
		g.Spec.Type = value(o.need("type", "static"), oneOf("group type", live.Static, live.DNS, live.ASN, live.Feed, live.Devices))
		members := func(parse func(string) (string, error), keys ...string) {
			o.only(append(keys, "type", "members", "refresh")...)
			g.Spec.Members = sortedSet(values(o.need("members", "[...]"), parse))
			g.Spec.Refresh = value(o.get("refresh"), asDuration)
		}
		switch g.Spec.Type {
		case live.Static:
			// A group may be empty, unlike a match list: it then matches nothing.
			if list := o.only("type", "members").need("members", "[192.0.2.0/24]"); len(list.items()) > 0 {
				g.Addrs = addrset.New(values(list, addrset.ParseRange)...)
			}
		case live.Devices:
			p.deviceGroups[g] = o.only("type", "members").need("members", "[role=web]")
		case live.ASN:
			members(asASN)
		case live.DNS:
			members(asDNSName, "grace")
			g.Spec.Grace = value(o.get("grace"), asDuration)
		case live.Feed:
			members(asLocation, "filter", "except")
			g.Spec.Filter, g.Spec.Except = readFilter(o.get("filter")), readFilter(o.get("except"))
		default:
			o.only("type", "members", "refresh", "grace", "filter", "except")
		}
	}
}

// nameGroup returns the group that a selector's "&name" stands for.
func (p *parser) nameGroup(text string, at Pos) (*Group, error) {
	name, err := asDNSName(text)
	if err != nil {
		return nil, err
	}
	if p.Groups["&"+name] == nil {
		p.Groups["&"+name] = &Group{Named: Named{"&" + name, at, true}, Spec: live.Spec{Type: live.DNS, Members: []string{name}}}
	}
	return p.Groups["&"+name], nil
}

func sortedSet(names []string) []string { return slices.Compact(slices.Sorted(slices.Values(names))) }

func asASN(text string) (string, error) {
	n, err := strconv.ParseUint(strings.TrimPrefix(strings.ToUpper(text), "AS"), 10, 32)
	if err != nil {
		return "", fmt.Errorf("%q is not an AS number; write one like 64500 or AS64500", text)
	}
	if n == 0 {
		return "", fmt.Errorf("%s marks address space that nobody announces; write a real AS number", text)
	}
	return fmt.Sprintf("AS%d", n), nil
}

var dnsName = regexp.MustCompile(`^([a-z0-9_][a-z0-9_-]{0,62}\.)*[a-z_][a-z0-9_-]{0,62}$`)

func asDNSName(text string) (string, error) {
	name := strings.TrimSuffix(strings.ToLower(text), ".")
	switch _, notAddress := addrset.ParseRange(text); {
	case strings.Contains(name, "*"):
		return "", fmt.Errorf("a wildcard such as %q cannot be resolved; list the names one by one", text)
	case notAddress == nil:
		return "", fmt.Errorf("%s is an address, not a name; put it in a static group", text)
	case len(name) > 253 || !dnsName.MatchString(name):
		return "", fmt.Errorf("%q is not a DNS name; write one like deb.example.org, in its xn-- form if it is not ASCII", text)
	}
	return name, nil
}

func asLocation(text string) (string, error) {
	if _, notAddress := addrset.ParseRange(text); notAddress == nil {
		return "", fmt.Errorf("%s is an address, not a URL or a file; put it in a static group", text)
	}
	if path, isFile := strings.CutPrefix(text, "file://"); isFile || !strings.Contains(text, "://") {
		return path, nil
	}
	u, err := url.Parse(text)
	if err != nil || u.Hostname() == "" || u.Scheme != "http" && u.Scheme != "https" {
		return "", errors.New("this is not a URL that Sluice can fetch; write one that starts with https:// or http://, or the name of a file")
	}
	return u.String(), nil
}

func readFilter(n node) (filter live.Filter) {
	o := n.object("the filter").only(live.Attributes...)
	if !o.faulty && len(o.fields) == 0 {
		n.fail("the filter is empty; write one like {service: CLOUDFRONT}, or remove the key")
	}
	for _, f := range o.fields {
		if filter == nil {
			filter = live.Filter{}
		}
		parse := asText
		if f.name == "family" {
			parse = oneOf("family", "ipv4", "ipv6")
		}
		filter[f.name] = values(f.value, parse)
	}
	return filter
}

func asDuration(text string) (time.Duration, error) {
	d, err := time.ParseDuration(strings.ToLower(text))
	if days, isDays := strings.CutSuffix(strings.ToLower(text), "d"); isDays {
		var n uint64
		n, err = strconv.ParseUint(days, 10, 16)
		d = time.Duration(n) * 24 * time.Hour
	}
	if err != nil || d < time.Second {
		return 0, fmt.Errorf("%q is not a time of at least a second; write one like 30m, 12h or 7d", text)
	}
	return d, nil
}
