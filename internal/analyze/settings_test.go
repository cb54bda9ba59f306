package analyze_test

import (
	"fmt"
	"strings"
	"testing"

	"sluice/internal/analyze"
	"sluice/internal/policy"
)

const forge = `zones: {staff: {subnets: 10.1.0.0/24}, guest: {subnets: 10.2.0.0/24}, lab: {subnets: 10.3.0.0/24}, srv: {subnets: 10.4.0.0/24}}
modules:
  forge:
    containers: {app: {publish: ["3000", "2222:22"]}}
    listens: [{port: 3000, source: staff}, {port: 22, source: staff}]
  other:
    containers: {app: {publish: "4000:80"}}
    listens: {port: 80, source: lab}
devices:
  git1: {class: host, addresses: 10.4.0.10, modules: [forge, other]}
  git2: {class: host, addresses: 10.4.0.11, modules: forge}
`

func set(t *testing.T, r *analyze.Revision, device string, kind policy.SettingKind, assignments ...string) *analyze.Revision {
	t.Helper()
	var parsed []analyze.Assignment
	for _, a := range assignments {
		reference, values, _ := strings.Cut(a, "=")
		parsed = append(parsed, analyze.Assignment{Reference: reference, Values: strings.Split(values, ",")})
	}
	next, err := r.Set(r.Policy.Devices[device].Workloads["forge"], kind, parsed)
	if err != nil {
		t.Fatal(err)
	}
	return next
}

func ports(r *analyze.Revision, device, module string) string {
	w := r.Policy.Devices[device].Workloads[module]
	if w == nil {
		return "gone"
	}
	text := map[bool]string{true: "degraded", false: "ok"}[w.Degraded()]
	for _, e := range analyze.Exposures(w) {
		text += fmt.Sprint(" ", strings.TrimSuffix(e.Publish, "/tcp"), e.Sources)
	}
	return text
}

func TestWhatADegradedModuleKeeps(t *testing.T) {
	start := set(t, set(t, load(t, forge), "git1", policy.Ports, "2222=222"), "git1", policy.Expose, "3000=staff,guest")
	start = set(t, start, "git2", policy.Expose, "3000=lab")
	const git2 = "ok 3000:3000[lab] 2222:22[staff]"
	for name, c := range map[string]struct {
		edits             []string
		git1, git2, cause string
	}{
		"nothing":                {nil, "ok 3000:3000[staff guest] 222:22[staff]", git2, ""},
		"a zone goes":            {[]string{"guest: {", "visitors: {"}, "degraded 3000:3000[staff] 222:22[staff]", git2, `unknown zone "guest"`},
		"the mapping goes":       {[]string{"2222:22", "2200:22"}, "degraded 3000:3000[staff guest] 2200:22[]", "ok 3000:3000[lab] 2200:22[staff]", "no longer has that mapping"},
		"another takes its port": {[]string{"4000:80", "222:80"}, "degraded 3000:3000[staff guest] []", git2, "taken by 222:80/tcp of module other"},
		"it is given more":       {[]string{"guest: {", "visitors: {", "22, source: staff", "22, source: all"}, "degraded 3000:3000[staff] 222:22[staff]", "ok 3000:3000[lab] 2222:22[all]", "guest"},
		"it is given less":       {[]string{"guest: {", "visitors: {", "22, source: staff", "22, source: 'staff:10.1.0.5'"}, "degraded 3000:3000[staff] 222:22[staff:10.1.0.5]", "ok 3000:3000[lab] 2222:22[staff:10.1.0.5]", "guest"},
		"a test forbids it":      {[]string{"devices:", "tests: {source: guest, dest: srv, expect: deny, devices: [git1, git2]}\ndevices:"}, "degraded 3000:3000[staff] 222:22[staff]", git2, "the test at p.yaml:9 fails"},
		"the module goes":        {[]string{"[forge, other]", "other"}, "gone", git2, "git1 does not run module forge"},
		"it makes room":          {[]string{"4000:80", "2222:80"}, "ok 3000:3000[staff guest] 222:22[staff]", git2, ""},
	} {
		t.Run(name, func(t *testing.T) {
			files := named(strings.NewReplacer(c.edits...).Replace(forge))
			r := start
			for range 2 { // A second revision must find it as the first left it.
				next, err := analyze.Succeed(r, files, nil)
				if err != nil {
					t.Fatal(err)
				}
				if r, err = analyze.LoadWith(next.Files, next.Stored, nil); err != nil || !r.Same(next) {
					t.Fatalf("it does not load as it was stored: %v", err)
				}
				if git1, git2 := ports(r, "git1", "forge"), ports(r, "git2", "forge"); git1 != c.git1 || git2 != c.git2 || !strings.HasPrefix(ports(r, "git1", "other"), "ok") {
					t.Errorf("git1 has %s, and git2 %s", git1, git2)
				}
				if degraded := analyze.Degradations(r.Policy.Stored); (c.cause == "") != (degraded == nil) || degraded != nil && !strings.Contains(degraded[0].Problem, c.cause) {
					t.Errorf("degraded: %+v", degraded)
				}
			}
			if back, err := analyze.Succeed(r, start.Files, nil); err != nil || !back.Same(start) {
				t.Errorf("the old text does not bring the settings back: %v", err)
			}
		})
	}
}

func TestATestThatFailsWithoutSettingsRefusesThePolicy(t *testing.T) {
	start := set(t, load(t, forge), "git1", policy.Ports, "2222=222")
	_, err := analyze.Succeed(start, named(forge+"tests: {source: staff, dest: srv, service: tcp/3000, devices: git1, expect: deny}\n"), nil)
	if !strings.Contains(fmt.Sprint(err), "this test expects deny") {
		t.Errorf("got %v", err)
	}
}

func TestPortsCanTradePlacesInOneChange(t *testing.T) {
	r := set(t, load(t, forge), "git1", policy.Ports, "2222=3000", "3000=2222")
	if got := ports(r, "git1", "forge"); got != "ok 2222:3000[staff] 3000:22[staff]" {
		t.Error(got)
	}
	if _, err := r.Unset("git1", "forge", policy.Ports, []string{"3000"}); !strings.Contains(fmt.Sprint(err), "change that one first") {
		t.Errorf("unsetting one of the two gives %v", err)
	}
}
