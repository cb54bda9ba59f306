package found

import (
	"cmp"
	"context"
	"encoding/json"
	"fmt"
	"net/netip"
	"slices"
	"strconv"
	"strings"

	"github.com/google/nftables"

	"sluice/internal/api"
	"sluice/internal/packet"
)

// runtimeTables are the tables that container runtimes keep, with the runtimes' names.
var runtimeTables = map[string]string{
	"docker-bridges": "docker", "netavark": "podman", "cni_hostport": "cni", "kube-proxy": "cni", "libvirt_network": "",
}

// nftListing is what "nft --json list table" prints, as libnftables-json(5) describes it.
type nftListing struct {
	Nftables []struct {
		Chain *nftChain
		Rule  *nftRule
	}
}

type nftChain struct{ Name, Type, Hook, Policy string }

type nftRule struct {
	Chain, Comment string
	Handle         int
	// Expr has an object for each statement, whose one key says what kind it is.
	Expr []map[string]any
}

// at follows keys into decoded JSON. It returns nil where one is missing.
func at(value any, keys ...string) any {
	for _, key := range keys {
		object, _ := value.(map[string]any)
		value = object[key]
	}
	return value
}

// texts writes a value, a prefix, a range or an anonymous set of them as nft's own syntax would.
func texts(value any) (list []string) {
	switch v := value.(type) {
	case string:
		return []string{v}
	case float64:
		return []string{strconv.Itoa(int(v))}
	case []any:
		for _, element := range v {
			list = append(list, texts(element)...)
		}
	case map[string]any:
		switch {
		case v["prefix"] != nil:
			return []string{text(at(v, "prefix", "addr")) + "/" + text(at(v, "prefix", "len"))}
		case v["range"] != nil:
			return []string{strings.Join(texts(v["range"]), "-")}
		}
		return texts(v["set"])
	}
	return list
}

func text(value any) string { return strings.Join(texts(value), ",") }

// conditions returns what a rule's fields must equal, by names such as "tcp dport" and "ct status".
func (r *nftRule) conditions() map[string]string {
	found := map[string]string{}
	for _, statement := range r.Expr {
		match := statement["match"]
		if op := at(match, "op"); op != "==" && op != "in" {
			continue
		}
		left, right := at(match, "left"), text(at(match, "right"))
		if protocol, field := text(at(left, "payload", "protocol")), text(at(left, "payload", "field")); field != "" {
			found[field] = right
			if protocol == "ip" || protocol == "ip6" {
				found["family"] = protocol
			} else if protocol != "th" {
				found["l4proto"] = protocol
			}
		} else if key := text(at(left, "ct", "key")); key != "" {
			found["ct "+strings.TrimPrefix(strings.TrimPrefix(key, "ip6 "), "ip ")] = right
		} else {
			found[text(at(left, "meta", "key"))] = right
		}
	}
	return found
}

// verdicts adds the verdicts in a statement, which may be within a map, to a step.
func (s *step) verdicts(value any) {
	switch v := value.(type) {
	case []any:
		for _, element := range v {
			s.verdicts(element)
		}
	case map[string]any:
		for key, inner := range v {
			switch key {
			case "drop", "reject", "queue":
				s.denies = true
			case "return":
				s.leaves = true
			case "jump", "goto":
				s.jumps, s.leaves = append(s.jumps, text(at(inner, "target"))), s.leaves || key == "goto"
			case "xt":
				s.denies = s.denies || at(inner, "name") == "REJECT"
			case "vmap":
				_, named := at(inner, "data").(string)
				s.denies = s.denies || named
				s.verdicts(at(inner, "data", "set"))
			}
		}
	}
}

func (r *nftRule) step(id tableID) step {
	c := r.conditions()
	s := step{handle: strconv.Itoa(r.Handle), proto: parseProto(c["l4proto"]), always: true}
	for _, statement := range r.Expr {
		s.verdicts(statement)
		for _, kind := range []string{"match", "vmap", "limit", "xt", "meter", "set"} {
			_, has := statement[kind]
			s.always = s.always && !has
		}
	}
	s.ban = c["ct state"] == "invalid" || s.denies && strings.HasPrefix(c["saddr"], "@") ||
		!slices.ContainsFunc(strings.Split(c["saddr"], ","), func(source string) bool { return !parseHost(source).IsValid() })
	s.ports = destPorts(map[string]string{"--dport": c["dport"]})
	if module, ok := strings.CutPrefix(r.Comment, tagPrefix); ok && !s.denies && s.jumps == nil {
		s.ours = &tagged{ref: s.handle, rule: rule{module, flows{
			translated: c["ct status"] == "dnat", proto: s.proto,
			ports:  parsePorts(cmp.Or(c["ct proto-dst"], c["dport"])),
			dest:   parseHost(cmp.Or(c["ct daddr"], c["daddr"])),
			source: parsePrefix(cmp.Or(c["ct saddr"], c["saddr"]), familyOf(id, c)),
		}}}
	}
	return s
}

func familyOf(id tableID, conditions map[string]string) packet.Family {
	if id.family == "ip6" || conditions["nfproto"] == "ipv6" || conditions["family"] == "ip6" {
		return packet.IPv6
	}
	return packet.IPv4
}

func (r *nftRule) published(id tableID) (list []api.Published) {
	c := r.conditions()
	for _, statement := range r.Expr {
		if to := parseHost(text(at(statement["dnat"], "addr"))); to.IsValid() {
			for _, ports := range destPorts(map[string]string{"--dport": c["dport"]}) {
				list = append(list, api.Published{
					Proto: parseProto(c["l4proto"]), Address: cmp.Or(parseHost(c["daddr"]), unspecified(packet.FamilyOf(to))), Ports: ports,
					To: netip.AddrPortFrom(to, parsePorts(text(at(statement["dnat"], "port"))).First), Runtime: runtimeTables[id.name],
				})
			}
		}
	}
	return list
}

// object is JSON for nft. Commands are sent in that form so that no name in them needs quoting.
type object = map[string]any

// nftStatements writes a rule. See iptablesSpec.
func nftStatements(id tableID, r rule) (list []object) {
	match := func(op string, left object, right any) {
		list = append(list, object{"match": object{"op": op, "left": left, "right": right}})
	}
	field := func(protocol, name, original string) object {
		if r.translated {
			return object{"ct": object{"key": original, "dir": "original"}}
		}
		return object{"payload": object{"protocol": protocol, "field": name}}
	}
	ip := nftFamily(r.family())
	if id.family == "inet" {
		match("==", object{"meta": object{"key": "nfproto"}}, fmt.Sprintf("ipv%d", r.family()))
	}
	if r.translated {
		match("==", object{"meta": object{"key": "l4proto"}}, int(r.proto))
		match("in", object{"ct": object{"key": "status"}}, "dnat")
	}
	if r.source.Bits() > 0 {
		match("==", field(ip, "saddr", ip+" saddr"), object{"prefix": object{"addr": r.source.Addr(), "len": r.source.Bits()}})
	}
	if r.dest.IsValid() {
		match("==", field(ip, "daddr", ip+" daddr"), r.dest)
	}
	var ports any = r.ports.First
	if r.ports.Last != r.ports.First {
		ports = object{"range": []uint16{r.ports.First, r.ports.Last}}
	}
	match("==", field(r.proto.String(), "dport", "proto-dst"), ports)
	return append(list, object{"accept": nil})
}

// nftPlace is a base chain as a place for openings.
func nftPlace(id tableID, t table, c *nftChain) place {
	refuses := t[c.Name].policyDrop || t.denies(c.Name, scope{})
	have, front := t.openings(c.Name, scope{})
	return place{
		firewall: Nftables, name: fmt.Sprintf("chain %s of table %s", c.Name, id), have: have,
		needs: func(r rule) bool { return refuses && id.covers(r.family()) && crosses(r, c.Hook) },
		change: func(ctx context.Context, add []rule, remove []tagged) error {
			var commands []object
			command := func(verb, handle string, body object) {
				body["family"], body["table"], body["chain"] = id.family, id.name, c.Name
				if handle != "" {
					body["handle"] = json.Number(handle)
				}
				commands = append(commands, object{verb: object{"rule": body}})
			}
			for _, r := range add {
				body := object{"expr": nftStatements(id, r), "comment": r.tag()}
				if steps := t[c.Name].steps; front < len(steps) {
					command("insert", steps[front].handle, body)
				} else {
					command("add", "", body)
				}
			}
			for _, old := range remove {
				command("delete", old.ref, object{})
			}
			script, err := json.Marshal(object{"nftables": commands})
			if err == nil {
				_, err = run(ctx, string(script), "nft", "--json", "--file", "-")
			}
			return err
		},
	}
}

// listTable reads a table, but for the elements of its named sets.
func listTable(ctx context.Context, id tableID) (l nftListing, err error) {
	request, err := json.Marshal(object{"nftables": []object{{"list": object{"table": object{"family": id.family, "name": id.name}}}}})
	if err != nil {
		return l, err
	}
	out, err := run(ctx, string(request), "nft", "--json", "--terse", "--stateless", "--file", "-")
	if err == nil {
		err = json.Unmarshal([]byte(out), &l)
	}
	return l, err
}

// readNftables adds base chains of one table to the view. If the table is firewalld's, it returns its rules.
func (v *view) readNftables(ctx context.Context, id tableID, bases []*nftables.Chain) (firewalld string) {
	_, isRuntime := runtimeTables[id.name]
	kind := Nftables
	if strings.HasPrefix(id.name, "firewalld") {
		kind = Firewalld
	}
	l, err := listTable(ctx, id)
	if err != nil {
		if !isRuntime {
			v.blind = append(v.blind, problem{kind, fmt.Errorf("table %s cannot be read: %w", id, err)})
		}
		return ""
	}
	t, byIptables, passesTranslated := table{}, false, false
	var chains []*nftChain
	for _, item := range l.Nftables {
		if c := item.Chain; c != nil {
			t[c.Name] = &chain{policyDrop: c.Policy == "drop"}
			if c.Type == "filter" && slices.ContainsFunc(bases, func(base *nftables.Chain) bool { return base.Name == c.Name }) {
				chains = append(chains, c)
			}
		}
	}
	for _, item := range l.Nftables {
		if r := item.Rule; r != nil && t[r.Chain] != nil {
			s := r.step(id)
			t[r.Chain].steps = append(t[r.Chain].steps, s)
			v.published = append(v.published, r.published(id)...)
			passesTranslated = passesTranslated || r.Chain == "filter_FORWARD" && r.conditions()["ct status"] == "dnat" && !s.denies
			byIptables = byIptables || slices.ContainsFunc(r.Expr, func(s map[string]any) bool { _, ok := s["xt"]; return ok })
			if id.name == "firewalld" {
				firewalld += fmt.Sprintln(*r)
			}
		}
	}

	for _, c := range chains {
		name := fmt.Sprintf("chain %s of table %s", c.Name, id)
		switch {
		case isRuntime || !crosses(rule{}, c.Hook) && c.Hook != "forward":
			continue
		case id.name == "firewalld" && c.Hook == "input":
			continue // Its zones are the way in.
		case id.name == "firewalld" && c.Hook == "forward" && passesTranslated:
			continue
		// A native rule in a table of iptables' would make that program refuse the whole table.
		case kind == Nftables && !byIptables && (c.Hook == "input" || c.Hook == "forward") && slices.Contains([]string{"ip", "ip6", "inet"}, id.family):
			v.places = append(v.places, nftPlace(id, t, c))
		default:
			if byIptables {
				name += ", which iptables made but cannot read here,"
			}
			v.obstacles = append(v.obstacles, obstacle{kind, name, func(r rule) bool {
				return id.covers(r.family()) && crosses(r, c.Hook) && t.threatens(c.Name, scope{}, r)
			}})
		}
		if t[c.Name].policyDrop || t.denies(c.Name, scope{bans: true}) {
			v.active[kind] = true
		}
	}
	return firewalld
}
