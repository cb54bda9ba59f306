// Package terraform serves the HTTP contract of the tomswallapi Terraform provider.
//
// Objects are kept as they were sent. Together they translate to one file of the policy, which stands
// beside the operator's own files in every revision and passes the same gate. A write is stored only if
// the whole policy passes with it, so what is stored can always be published.
package terraform

import (
	"cmp"
	"encoding/json"
	"errors"
	"fmt"
	"maps"
	"reflect"
	"slices"
	"strings"

	"sluice/internal/policy"
)

// kind is a resource of the provider, by the name that it has there.
type kind string

const (
	fabricKind    kind = "fabric"
	zoneKind      kind = "zone"
	deviceKind    kind = "device"
	bindingKind   kind = "binding"
	groupKind     kind = "address_group"
	portgroupKind kind = "portgroup"
	varKind       kind = "var"
	ruleKind      kind = "rule"
	policyKind    kind = "policy"
	hostKind      kind = "host"
	snatKind      kind = "snat"
	natKind       kind = "nat"
	netmapKind    kind = "netmap"
	blruleKind    kind = "blrule"
)

type (
	fabric struct {
		Name             string `json:"name"`
		Description      string `json:"description"`
		EnforceOnRouters bool   `json:"enforce_on_routers"`
	}
	zone struct {
		Name    string   `json:"name"`
		Type    string   `json:"type"`
		Subnets []string `json:"subnets"`
		Parent  string   `json:"parent"`
	}
	device struct {
		Name     string            `json:"name"`
		Class    string            `json:"class"`
		Fabric   string            `json:"fabric"`
		Resolver []string          `json:"resolver"`
		Settings map[string]string `json:"settings"`
	}
	binding struct {
		Device     string   `json:"device"`
		Zone       string   `json:"zone"`
		Interfaces []string `json:"interfaces"`
	}
	addressGroup struct {
		Name        string   `json:"name"`
		Type        string   `json:"type"`
		Description string   `json:"description"`
		Members     []string `json:"members"`
		Refresh     string   `json:"refresh"`
	}
	portgroup struct {
		Name  string   `json:"name"`
		Proto string   `json:"proto"`
		Ports []string `json:"ports"`
	}
	variable struct {
		Key   string `json:"key"`
		Value string `json:"value"`
	}
	rule struct {
		Priority  int64    `json:"priority"`
		Action    string   `json:"action"`
		Source    []string `json:"source"`
		Dest      []string `json:"dest"`
		Portgroup string   `json:"portgroup"`
		Proto     string   `json:"proto"`
		Ports     []string `json:"ports"`
		Log       string   `json:"log"`
		Comment   string   `json:"comment"`
	}
	zonePolicy struct {
		Priority int64  `json:"priority"`
		Source   string `json:"source"`
		Dest     string `json:"dest"`
		Action   string `json:"action"`
		Log      string `json:"log"`
	}
	host struct {
		Device     string   `json:"device"`
		Zone       string   `json:"zone"`
		Interface  string   `json:"interface"`
		Addresses  []string `json:"addresses"`
		Exclusions []string `json:"exclusions"`
		Dynamic    bool     `json:"dynamic"`
	}
	snat struct {
		Action      string   `json:"action"`
		Source      string   `json:"source"`
		Egress      string   `json:"egress"`
		Address     string   `json:"address"`
		Probability *float64 `json:"probability"`
		Comment     string   `json:"comment"`
	}
	staticNAT struct {
		Device    string `json:"device"`
		External  string `json:"external"`
		Internal  string `json:"internal"`
		Interface string `json:"interface"`
		Comment   string `json:"comment"`
	}
	netmap struct {
		Type    string `json:"type"`
		FromNet string `json:"from_net"`
		ToNet   string `json:"to_net"`
		Anchor  string `json:"anchor"`
		Comment string `json:"comment"`
	}
	blrule struct {
		Priority int64    `json:"priority"`
		Action   string   `json:"action"`
		Source   string   `json:"source"`
		Dest     string   `json:"dest"`
		Proto    string   `json:"proto"`
		Dport    []string `json:"dport"`
		Sport    []string `json:"sport"`
		Log      string   `json:"log"`
		Comment  string   `json:"comment"`
	}
)

// resource is how a kind is reached and read.
type resource struct {
	collection string
	shape      reflect.Type
	// keyFields repeat the path's key in the body. A kind without any is numbered by the server.
	keyFields []string
}

var resources = map[kind]resource{
	fabricKind:    {"fabrics", reflect.TypeFor[fabric](), []string{"name"}},
	zoneKind:      {"zones", reflect.TypeFor[zone](), []string{"name"}},
	deviceKind:    {"devices", reflect.TypeFor[device](), []string{"name"}},
	bindingKind:   {"bindings", reflect.TypeFor[binding](), []string{"device", "zone"}},
	groupKind:     {"address-groups", reflect.TypeFor[addressGroup](), []string{"name"}},
	portgroupKind: {"portgroups", reflect.TypeFor[portgroup](), []string{"name"}},
	varKind:       {"vars", reflect.TypeFor[variable](), []string{"key"}},
	ruleKind:      {"rules", reflect.TypeFor[rule](), nil},
	policyKind:    {"policies", reflect.TypeFor[zonePolicy](), nil},
	hostKind:      {"hosts", reflect.TypeFor[host](), nil},
	snatKind:      {"snat", reflect.TypeFor[snat](), nil},
	natKind:       {"nat", reflect.TypeFor[staticNAT](), nil},
	netmapKind:    {"netmap", reflect.TypeFor[netmap](), nil},
	blruleKind:    {"blrules", reflect.TypeFor[blrule](), nil},
}

// unsupported lists the collections of the provider's other resources.
var unsupported = strings.Fields(`conntrack secmarks mangle accounting tunnels stopped-rules maclist arp-rules providers routes
	routing-rules proxy-arp proxy-ndp tc-devices tc-classes tc-filters tc-interfaces tc-priorities`)

// key identifies an object: by a name, which for a binding is "device:zone", or by a number.
type key struct {
	Kind kind   `json:"kind"`
	Name string `json:"name,omitempty"`
	ID   int64  `json:"id,omitempty"`
}

func (k key) String() string {
	if k.ID != 0 {
		return fmt.Sprintf("%s %d", k.Kind, k.ID)
	}
	return fmt.Sprintf("%s %+q", k.Kind, k.Name)
}

func (k key) compare(o key) int {
	return cmp.Or(cmp.Compare(k.Kind, o.Kind), cmp.Compare(k.ID, o.ID), cmp.Compare(k.Name, o.Name))
}

// fields is the body of an object as it was sent.
type fields = map[string]json.RawMessage

// object is immutable.
type object struct {
	fields fields
	// value points to the kind's shape.
	value any
}

type objects map[key]object

func (all objects) keys() []key { return slices.SortedFunc(maps.Keys(all), key.compare) }

// decode reads an object. A field that nothing would enforce is refused.
func decode(k kind, sent fields) (object, error) {
	shape := resources[k].shape
	if shape == nil {
		return object{}, fmt.Errorf("the kind %q is unknown to this version of Sluice; upgrade Sluice", k)
	}
	var known []string
	for field := range shape.Fields() {
		known = append(known, field.Tag.Get("json"))
	}
	value := reflect.New(shape)
	for _, name := range slices.Sorted(maps.Keys(sent)) {
		i := slices.Index(known, name)
		if i < 0 {
			return object{}, policy.Unknown("field", name, known)
		}
		err := json.Unmarshal(sent[name], value.Elem().Field(i).Addr().Interface())
		if mismatch, ok := errors.AsType[*json.UnmarshalTypeError](err); ok {
			return object{}, fmt.Errorf("%s: a JSON %s does not fit here; send a %s", name, mismatch.Value, shape.Field(i).Type)
		}
		if err != nil {
			return object{}, err
		}
	}
	return object{sent, value.Interface()}, nil
}
