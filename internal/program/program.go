// Package program describes what one device runs. It is all that an agent knows of a policy.
//
// Nothing in a program refers to the policy's text, so moving a line changes no program.
// Programs and their tables are immutable once built, and are shared freely.
package program

import (
	"bytes"
	"crypto/sha256"
	"encoding/hex"
	"encoding/json"
	"errors"
	"fmt"
	"maps"
	"net/netip"
	"slices"
	"sync"

	"sluice/internal/packet"
)

// Format is the version of the encoded form. It rises whenever an older agent would misread a program.
// Every earlier one is still read.
const Format = 2

// Stage is one of the three decisions that a device makes about a flow, in order.
type Stage int

// The stages. DNAT sees a flow as it arrives; the other two see it after DNAT.
const (
	DNAT Stage = iota
	Filter
	SNAT
)

// Stages lists them in order.
var Stages = [...]Stage{DNAT, Filter, SNAT}

func (s Stage) String() string { return [...]string{"dnat", "filter", "snat"}[s] }

// Program is a device's whole firewall, less the members of its live groups.
type Program struct {
	Builtins  Builtins            `json:"builtins"`
	Tables    [len(Stages)]*Table `json:"tables"`
	Gates     []Gate              `json:"gates,omitzero"`
	Workloads Workloads           `json:"workloads,omitzero"`

	once        sync.Once
	hash, shape string
}

// Builtins are the settings that come ahead of all tables, and that rollouts do not stage.
type Builtins struct {
	// Server is where agents reach the server. TCP to it always passes.
	Server     []netip.AddrPort `json:"server,omitzero"`
	Clamps     []Clamp          `json:"clamps,omitzero"`
	Forwarding bool             `json:"forwarding,omitzero"`
	Bridges    []Bridge         `json:"bridges,omitzero"`
}

// Clamp caps the TCP segment size on every interface that matches a pattern. Zero follows the route.
type Clamp struct {
	Pattern packet.Pattern `json:"pattern"`
	MSS     uint16         `json:"mss"`
}

// Gate holds back flows that a stage newly gives an outcome to. A flow in the guard to which the
// stage gives Outcome is stopped, unless the earlier table Was gave it the same.
type Gate struct {
	Stage   Stage         `json:"stage"`
	Outcome packet.Action `json:"outcome"`
	Guard   []packet.Box  `json:"guard"`
	// Was is only meaningful within the guard: rules that cannot match there are left out.
	Was *Table `json:"was"`
	// Now is the stage's own table, cut down likewise. A filter gate has none, since it only sees
	// what the filter has accepted.
	Now *Table `json:"now,omitzero"`
}

// copy returns the program without its cached hashes.
func (p *Program) copy() *Program {
	return &Program{Builtins: p.Builtins, Tables: p.Tables, Gates: p.Gates, Workloads: p.Workloads}
}

// Holds reports whether the program keeps anything back for a rollout.
func (p *Program) Holds() bool { return len(p.Gates) > 0 || p.Workloads.Held }

// WithHeldOpenings returns the program with only some of its openings.
func (p *Program) WithHeldOpenings(openings []Opening) *Program {
	next := p.copy()
	next.Workloads.Openings, next.Workloads.Held = openings, true
	return next
}

// WithGates returns the program with other gates.
func (p *Program) WithGates(gates []Gate) *Program {
	next := p.copy()
	next.Gates = gates
	return next
}

// WithServer returns the program with more addresses of the server.
func (p *Program) WithServer(more []netip.AddrPort) *Program {
	next := p.copy()
	next.Builtins.Server = slices.Compact(slices.SortedFunc(slices.Values(slices.Concat(p.Builtins.Server, more)), netip.AddrPort.Compare))
	return next
}

// Hash identifies the program's content.
func (p *Program) Hash() string {
	p.once.Do(p.digest)
	return p.hash
}

// Shape is like Hash, but leaves out the members of static groups: programs of one shape differ
// only by element operations.
func (p *Program) Shape() string {
	p.once.Do(p.digest)
	return p.shape
}

func (p *Program) digest() {
	outline := func(of func(*Table) string, w Workloads) string {
		parts := []string{Digest(p.Builtins)}
		for _, t := range p.Tables {
			parts = append(parts, of(t))
		}
		for _, g := range p.Gates {
			parts = append(parts, g.Stage.String(), g.Outcome.String(), Digest(g.Guard), g.Was.Hash())
			if g.Now != nil {
				parts = append(parts, of(g.Now))
			}
		}
		if !w.IsZero() {
			parts = append(parts, Digest(w))
		}
		return Digest(parts)
	}
	p.hash, p.shape = outline((*Table).Hash, p.Workloads), outline((*Table).shapeHash, p.Workloads.shape())
}

// Digest returns a hash of a value's JSON form.
func Digest[T any](v T) string {
	h := sha256.New()
	if err := json.NewEncoder(h).Encode(v); err != nil {
		panic(err) // Only plain data is hashed.
	}
	return hex.EncodeToString(h.Sum(nil)[:16])
}

// LiveGroups returns the names of the live groups that the program refers to, sorted.
func (p *Program) LiveGroups() []string {
	names := map[string]bool{}
	tables := slices.Clone(p.Tables[:])
	for _, g := range p.Gates {
		tables = append(tables, g.Was)
	}
	for _, t := range tables {
		for term := range terms(t.Rules) {
			if term.Live != "" {
				names[term.Live] = true
			}
		}
	}
	return slices.Sorted(maps.Keys(names))
}

type envelope[T any] struct {
	Format  int    `json:"format"`
	Hash    string `json:"hash"`
	Program T      `json:"program"`
}

// Encode returns the form in which a program is stored and sent.
func (p *Program) Encode() []byte {
	// The library writes all but the rules, for which it leaves marks. No string can hold one, for its quotes.
	const mark, typicalBytes = `"rules":[null]`, 256
	outline, rules := p.WithGates(slices.Clone(p.Gates)), 0
	var lists [][]*Rule
	for _, place := range outline.tables() {
		if t := *place; t != nil && len(t.Rules) > 0 {
			lists, rules, *place = append(lists, t.Rules), rules+len(t.Rules), t.WithRules(nil)
			(*place).Rules, (*place).Static = []*Rule{nil}, t.Static
		}
	}
	rest, err := json.Marshal(envelope[*Program]{Format, p.Hash(), outline})
	if err != nil {
		panic(err) // A program is plain data.
	}
	data := make([]byte, 0, len(rest)+typicalBytes*rules)
	for _, list := range lists {
		before, after, _ := bytes.Cut(rest, []byte(mark))
		data, rest = append(append(data, before...), `"rules":`...), after
		data = appendList(data, list, func(text []byte, r *Rule) []byte { return r.appendAs(text, r.ID) })
	}
	return append(data, rest...)
}

// tables returns the places of the program's tables, in the order in which they are encoded. Some may hold nil.
func (p *Program) tables() (places []**Table) {
	for i := range p.Tables {
		places = append(places, &p.Tables[i])
	}
	for i := range p.Gates {
		places = append(places, &p.Gates[i].Was, &p.Gates[i].Now)
	}
	return places
}

// Decode reads what Encode wrote. It refuses a newer format and a program that does not match its hash.
func Decode(data []byte) (*Program, error) {
	var e envelope[json.RawMessage]
	if err := json.Unmarshal(data, &e); err != nil {
		return nil, fmt.Errorf("the program is damaged: %w", err)
	}
	if e.Format < 1 || e.Format > Format {
		return nil, fmt.Errorf("the program has format %d, and this version of Sluice reads formats up to %d; upgrade Sluice on this machine", e.Format, Format)
	}
	p := new(Program)
	if err := json.Unmarshal(e.Program, p); err != nil {
		return nil, fmt.Errorf("the program is damaged: %w", err)
	}
	if !p.complete() || p.Hash() != e.Hash {
		return nil, errors.New("the program is damaged: it does not match its hash")
	}
	return p, nil
}

func (p *Program) complete() bool {
	for _, g := range p.Gates {
		if !slices.Contains(Stages[:], g.Stage) || !g.Was.complete() || g.Stage != Filter && !g.Now.complete() {
			return false
		}
	}
	return p.Workloads.complete() && !slices.ContainsFunc(p.Tables[:], func(t *Table) bool { return !t.complete() })
}
