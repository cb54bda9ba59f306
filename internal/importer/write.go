package importer

import (
	"cmp"
	"fmt"
	"maps"
	"regexp"
	"slices"
	"strconv"
	"strings"

	"sluice/internal/addrset"
	"sluice/internal/analyze"
	"sluice/internal/packet"
	"sluice/internal/policy"
)

// Result is an imported policy, with all the ways in which it differs from the original.
type Result struct {
	Policy    string    `json:"policy"`
	Omissions []Finding `json:"omissions"`
	Notes     []Finding `json:"notes"`
}

type writer struct {
	zones []*zone
	// everything is "all": its children are the zones, and then the device itself.
	everything               *zone
	groups                   []*group
	named                    []namedService
	groupNames, serviceNames names
	text                     strings.Builder
}

// Write returns a draft as the policy of one device. The policy has passed the gate. The draft is used up.
func Write(d *Draft, device string) (Result, error) {
	d.reportBuiltIns()
	for _, t := range d.Tables {
		t.gatherSources()
		t.settlePermits()
	}
	own := &zone{name: policy.FW, extent: On(Own, addrset.All)}
	w := &writer{zones: d.layout(), groupNames: names{}, serviceNames: names{}}
	w.everything = &zone{name: policy.All, children: append(slices.Clip(w.zones), own)}
	for _, z := range w.everything.children {
		w.everything.extent = w.everything.extent.Union(z.extent)
	}
	for _, g := range d.Groups {
		w.groups = append(w.groups, &group{Group: g})
	}

	var rules, policies, nat []entry
	for _, t := range d.Tables {
		var r, p, n []entry
		for i, rule := range t.Rules {
			r = append(r, w.rule(t.Family, rule, t.settledAt(i), false))
		}
		for _, rule := range t.Policies {
			p = append(p, w.rule(t.Family, rule, t.Settled, true))
		}
		for _, translation := range t.NAT {
			n = append(n, w.nat(t, translation))
		}
		rules, policies, nat = join(rules, r), join(policies, p), append(nat, n...)
	}

	result := sortFindings(d.Findings)
	w.header(d.Title, result)
	w.definitions()
	w.device(d, device)
	w.list("rules", rules)
	w.list("policies", policies)
	w.list("nat", nat)
	w.findings("\n# Notes on the import:", result.Notes)
	result.Policy = w.text.String()

	file, err := policy.NewFile("the imported policy", []byte(result.Policy))
	if err == nil {
		_, err = analyze.Check([]policy.File{file}, nil)
	}
	if err != nil {
		return result, fmt.Errorf("the import gave a policy that is not valid, which is a fault in Sluice; please report it: %s", err.Error())
	}
	return result, nil
}

// sortFindings puts the gravest first, and the rest in the order of the text.
func sortFindings(findings []Finding) (r Result) {
	gravity := []Effect{Denial, Permission, Feature, Wider, Note}
	slices.SortFunc(findings, func(a, b Finding) int {
		return cmp.Or(slices.Index(gravity, a.Effect)-slices.Index(gravity, b.Effect), cmp.Compare(a.File, b.File), a.Line-b.Line, cmp.Compare(a.Message, b.Message))
	})
	for _, f := range slices.Compact(findings) {
		if f.Effect.Omits() {
			r.Omissions = append(r.Omissions, f)
		} else {
			r.Notes = append(r.Notes, f)
		}
	}
	return r
}

var plainScalar = regexp.MustCompile(`^[A-Za-z0-9][A-Za-z0-9_./-]*$`)

func scalar(text string) string {
	if plainScalar.MatchString(text) && !strings.EqualFold(text, "null") {
		return text
	}
	return strconv.Quote(plainText(text))
}

func list(values []string) string {
	if len(values) == 1 {
		return scalar(values[0])
	}
	quoted := make([]string, len(values))
	for i, v := range values {
		quoted[i] = scalar(v)
	}
	return "[" + strings.Join(quoted, ", ") + "]"
}

func (w *writer) line(format string, args ...any) { fmt.Fprintf(&w.text, format+"\n", args...) }

func (w *writer) remarks(remarks []string) {
	for _, remark := range remarks {
		w.line("  # %s", plainText(remark))
	}
}

// paragraph writes a comment that is wrapped to be read.
func (w *writer) paragraph(first, text string) {
	const width = 120
	line := "#" + first
	for word := range strings.FieldsSeq(plainText(text)) {
		if len(line)+len(word) >= width && len(line) > width/2 {
			w.line("%s", line)
			line = "#" + strings.Repeat(" ", len(first))
		}
		line += " " + word
	}
	w.line("%s", line)
}

func (w *writer) findings(heading string, findings []Finding) {
	if len(findings) > 0 {
		w.line("%s", heading)
	}
	for _, f := range findings {
		w.paragraph(" -", f.String())
	}
}

func (w *writer) header(title string, r Result) {
	w.paragraph("", "Imported from "+title+".")
	w.findings("# It does NOT do all that the original does:", r.Omissions)
	w.line("\n# Name the operators' way in, which no rule can then close:")
	w.line(`# management: {source: "all:192.0.2.10", service: ssh}`)
}

func (w *writer) definition(o Origin, name, value string) {
	w.remarks(o.Remarks)
	if o.Comment != "" {
		value += " # " + plainText(o.Comment)
	}
	w.line("  %s: %s", scalar(name), value)
}

// outside guesses the zone of the rest of the world. On one firewall that decides no verdict, only what explain assumes.
func (w *writer) outside() *zone {
	candidates := slices.DeleteFunc(slices.Clone(w.zones), func(z *zone) bool { return !z.subnets.IsZero() })
	for _, name := range []string{"net", "wan", "inet", "internet", "ext"} {
		if i := slices.IndexFunc(candidates, func(z *zone) bool { return z.name == name }); i >= 0 {
			return candidates[i]
		}
	}
	return nil
}

func (w *writer) definitions() {
	heading := func(name string, items int) {
		if items > 0 {
			w.line("\n%s:", name)
		}
	}
	heading("zones", len(w.zones))
	for _, z := range flatten(w.zones) {
		var e entry
		if z.parent != nil {
			e.set("parent", z.parent.name)
		}
		var subnets []string
		for _, r := range z.subnets.Ranges() {
			for _, prefix := range r.Prefixes() {
				subnets = append(subnets, prefix.String())
			}
		}
		e.set("subnets", subnets...)
		if z == w.outside() {
			e.set("default", "true")
		}
		w.definition(z.Origin, z.name, "{"+strings.Join(e.keys, ", ")+"}")
	}
	used := slices.DeleteFunc(slices.Clone(w.groups), func(g *group) bool { return g.name == "" })
	heading("groups", len(used))
	for _, g := range used {
		w.definition(g.Origin, g.name, "{type: static, members: "+longList(nameable(g.Addrs).Strings())+"}")
	}
	heading("services", len(w.named))
	for _, s := range w.named {
		w.definition(Origin{}, s.name, longList(s.members))
	}
}

// longList writes a list with a few values on each line.
func longList(values []string) string {
	if len(values) <= inlineServices {
		return list(values)
	}
	var lines []string
	for chunk := range slices.Chunk(values, inlineServices) {
		lines = append(lines, strings.TrimSuffix(strings.TrimPrefix(list(chunk), "["), "]"))
	}
	return "[\n    " + strings.Join(lines, ",\n    ") + "]"
}

func (w *writer) device(d *Draft, name string) {
	w.line("\ndevices:\n  %s:\n    class: firewall", scalar(name))
	var bindings []string
	for _, z := range flatten(w.zones) {
		var links []string
		for _, link := range z.links {
			links = append(links, string(link))
		}
		if links != nil {
			bindings = append(bindings, scalar(z.name)+": "+list(links))
		}
	}
	if bindings != nil {
		w.line("    bindings: {%s}", strings.Join(bindings, ", "))
	}
	if !slices.ContainsFunc(flatten(w.zones), func(z *zone) bool { return slices.Contains(z.links, packet.AnyInterface) }) {
		w.line("    container_bridges: [] # Remove this if the machine runs containers, or they have no network.")
	} else {
		w.line("    # container_bridges: [docker0, \"br-*\"] # Add this if the machine runs containers, or they count as outside.")
	}
	if d.Forwarding {
		w.line("    forwarding: true")
	}
	var interfaces []string
	for _, link := range slices.SortedFunc(maps.Keys(d.MSS), packet.BySpecificity) {
		interfaces = append(interfaces, fmt.Sprintf("%s: {mss: %s}", scalar(string(link)), scalar(d.MSS[link])))
	}
	if interfaces != nil {
		w.line("    interfaces: {%s}", strings.Join(interfaces, ", "))
	}
}

func (w *writer) list(section string, entries []entry) {
	if slices.ContainsFunc(entries, func(e entry) bool { return e.keys != nil }) {
		w.line("\n%s:", section)
	} else if slices.ContainsFunc(entries, func(e entry) bool { return len(e.remarks) > 0 }) {
		w.line("\n# %s:", section)
	}
	for _, e := range entries {
		if w.remarks(e.remarks); e.keys == nil {
			continue
		}
		if e.family != packet.BothFamilies {
			e.set("family", strings.ToLower(e.family.String()))
		}
		if comment := plainText(e.comment); comment != "" {
			e.set("comment", comment)
		}
		w.line("  - {%s}", strings.Join(e.keys, ", "))
	}
}
