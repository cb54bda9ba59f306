package main

import (
	"go/build"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"testing"

	"sluice/internal/lab"
)

func packaged(name string) string {
	return string(must(os.ReadFile(filepath.Join("../../packaging", name))))
}

// verifyBoot has systemd judge the units as part of a boot, among the machine's own, and returns its complaints.
func verifyBoot(t *testing.T, edit *strings.Replacer) string {
	dir := t.TempDir()
	units := map[string]string{
		// It stands for any network manager that starts as early as one can.
		"net.service": "[Unit]\nDefaultDependencies=no\nAfter=network-pre.target\nBefore=network.target sysinit.target\nWants=network.target\n[Service]\nExecStart=/bin/true\n",
		"boot.target": "[Unit]\nRequires=sysinit.target basic.target net.service sluice-agent.service sluice-server.service\n",
	}
	args := []string{"verify", "--man=no", "boot.target"}
	for _, name := range []string{"sluice-load.service", "sluice-agent.service", "sluice-server.service"} {
		units[name], args = strings.ReplaceAll(edit.Replace(packaged("systemd/"+name)), "/usr/bin/sluice", binary), append(args, name)
	}
	for name, text := range units {
		must(0, os.WriteFile(filepath.Join(dir, name), []byte(text), 0o644))
	}
	must(0, os.Mkdir(filepath.Join(dir, "sysinit.target.wants"), 0o755))
	must(0, os.Symlink("../sluice-load.service", filepath.Join(dir, "sysinit.target.wants/sluice-load.service")))

	cmd := exec.CommandContext(t.Context(), "systemd-analyze", args...)
	cmd.Env = append(os.Environ(), "SYSTEMD_UNIT_PATH="+dir+":")
	out, err := cmd.CombinedOutput()
	complaints := strings.Join(regexp.MustCompile(`(?m)^.*(sluice-\w+\.service|boot\.target|cycle).*$`).FindAllString(string(out), -1), "\n")
	if err != nil {
		complaints += err.Error() + "\n" + string(out)
	}
	return complaints
}

func TestSystemdAcceptsTheUnits(t *testing.T) {
	t.Parallel()
	if complaints := verifyBoot(t, strings.NewReplacer()); complaints != "" {
		t.Error(complaints)
	}
	if complaints := verifyBoot(t, strings.NewReplacer("DefaultDependencies=no", "")); !strings.Contains(complaints, "ordering cycle") {
		t.Errorf("a loader that starts late should make an ordering cycle, but systemd says %q", complaints)
	}
}

func TestTheUnitsRunCommandsThatExist(t *testing.T) {
	s := newSite(t)
	for name, settings := range map[string]string{"load": "", "agent": packaged("agent.env"), "server": packaged("server.env")} {
		unit := packaged("systemd/sluice-" + name + ".service")
		command := regexp.MustCompile(`ExecStart=/usr/bin/sluice (\w+)`).FindStringSubmatch(unit)[1]
		for _, line := range regexp.MustCompile(`.*SLUICE_FLAGS.*`).FindAllString(unit+settings, -1) {
			s.says(s.run(command, "--help"), longFlag.FindAllString(line, -1)...)
		}
		s.says(s.run(command, "--help"), "sluice "+command)
	}
}

func TestThePackageHasWhatItsDocsLinkTo(t *testing.T) {
	var shipped []string
	for _, m := range regexp.MustCompile(`src: ([\w./]+), dst: /usr/share/doc/sluice/([\w./]+)`).FindAllStringSubmatch(packaged("nfpm.yaml"), -1) {
		if m[1] == m[2] {
			shipped = append(shipped, m[1])
		}
	}
	for _, page := range must(filepath.Glob("../../docs/*.md")) {
		for _, m := range regexp.MustCompile(`\]\(\.\./([^)#]+)`).FindAllStringSubmatch(string(must(os.ReadFile(page))), -1) {
			if !slices.ContainsFunc(shipped, func(path string) bool { return strings.HasPrefix(m[1], path) }) {
				t.Errorf("%s links to %s, which the package lacks", filepath.Base(page), m[1])
			}
		}
	}
}

func TestThePackageNeverOpensAMachineSilently(t *testing.T) {
	if !lab.CanBoot() {
		t.Skip("needs root")
	}
	s := newSite(t)
	s.edge.Boot()
	s.check(s.lab.Err())
	for _, name := range []string{"postinstall", "preremove", "postremove"} {
		s.check(s.edge.WriteFile("/usr/sbin/"+name, packaged("scripts/"+name), 0o755))
	}
	s.check(s.edge.WriteFile("/usr/sbin/systemctl", "#!/bin/sh\necho systemctl \"$@\"\n", 0o755))
	shell := func(script string) string {
		t.Helper()
		out, err := s.edge.Shell(t.Context(), script)
		s.check(err)
		return out
	}
	onEdge := func(args ...string) {
		t.Helper()
		_, err := s.RunOn(t.Context(), s.edge, args...)
		s.check(err)
	}
	const restartsOnly = "systemctl daemon-reload\nsystemctl try-restart sluice-server.service\nsystemctl try-restart sluice-agent.service\n"

	if out := shell("mkdir -p /run/systemd/system; postinstall configure"); out != restartsOnly {
		t.Errorf("installing does:\n%s", out)
	}
	if onEdge("load"); shell("nft list tables") != "" {
		t.Error("the boot loader filters on a machine that was never given a policy")
	}

	onEdge("apply", s.write(zones+firewalls), "--local", "--device", "edge", "--yes")
	for _, upgrade := range []string{"preremove upgrade 2; postinstall configure 1", "postinstall 2; preremove 1"} {
		if out := shell(upgrade); out != restartsOnly {
			t.Errorf("%s does:\n%s", upgrade, out)
		}
	}
	for _, removal := range []string{"preremove remove", "preremove 0"} {
		if out := shell("if " + removal + "; then exit 1; fi; postinstall abort-remove"); !strings.Contains(out, "sluice uninstall") || strings.Contains(out, "sluice-agent.service") {
			t.Errorf("%s does:\n%s", removal, out)
		}
	}
	shell("nft flush ruleset")
	onEdge("load")
	s.says(shell("nft list tables"), "inet sluice")

	onEdge("uninstall", "--yes")
	s.says(shell("preremove remove; postremove purge"), "systemctl disable --now sluice-agent.service sluice-server.service")
}

// A real build for macOS takes minutes. This compiles the files that it would take with what is already built for Linux.
func TestTheServerAndItsClientsBuildForMacOS(t *testing.T) {
	t.Parallel()
	seen := map[string]bool{}
	var visit func(name string)
	visit = func(name string) {
		if seen[name] {
			return
		}
		seen[name] = true
		darwin := build.Default
		darwin.GOOS = "darwin"
		p := must(darwin.ImportDir("../../internal/"+name, 0))
		for _, path := range p.Imports {
			if inner, ours := strings.CutPrefix(path, "sluice/internal/"); ours {
				visit(inner)
			} else if linuxOnly.MatchString(path) && name != "disk" { // That takes only flock, which macOS has too.
				t.Errorf("%s imports %s, and macOS would build it; reach it only from files for Linux", name, path)
			}
		}
		if name == "cli" {
			cmd := exec.CommandContext(t.Context(), "go", append([]string{"build"}, p.GoFiles...)...) // Named files are built whatever their constraints.
			cmd.Dir = p.Dir
			if out, err := cmd.CombinedOutput(); err != nil {
				t.Errorf("%v\n%s", err, out)
			}
		}
	}
	visit("cli")
}

var linuxOnly = regexp.MustCompile(`netlink|netns|nftables|ti-mo/|x/sys/unix`)
