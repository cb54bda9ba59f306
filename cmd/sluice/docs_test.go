package main

import (
	"cmp"
	"os"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"testing"

	"sluice/internal/lab"
)

var (
	codeBlock  = regexp.MustCompile("(?ms)^```(\\w+)\n(.*?)^```$")
	namedBlock = regexp.MustCompile(`^# (\S+\.yaml)\n`)
	link       = regexp.MustCompile(`\]\(([^):#]*)(?:#([^)]+))?\)`)
	headline   = regexp.MustCompile(`(?m)^#+ (.*)$`)
	notInSlug  = regexp.MustCompile(`[^a-z0-9 _-]`)
	mention    = regexp.MustCompile(`(?m)(?:^|[\s"(/` + "`" + `])sluice ((?:groups |rollout |tokens |devices |settings |modules |import )?[a-z]+)([^\n` + "`" + `|)#]*)`)
	longFlag   = regexp.MustCompile(`--[a-z-]+`)
)

// In a page, each yaml block must pass check, and is saved if its first line is "# NAME.yaml". Each
// console block is run in the page's own site, and "..." in its output stands for any text. Commands
// in sh blocks act on real machines, so of those it is checked that they and their flags exist.
func TestDocs(t *testing.T) {
	for _, page := range append(must(filepath.Glob("../../docs/*.md")), "../../README.md") {
		t.Run(filepath.Base(page), func(t *testing.T) {
			s, text := newSite(t), string(must(os.ReadFile(page)))
			s.check(os.CopyFS(s.Path("examples"), os.DirFS("../../examples")))
			for _, block := range codeBlock.FindAllStringSubmatch(text, -1) {
				switch language, body := block[1], block[2]; language {
				case "yaml":
					name := "unnamed.yaml"
					if named := namedBlock.FindStringSubmatch(body); named != nil {
						name = named[1]
					}
					s.check(s.Write(name, body))
					s.run("check", name)
				case "console":
					s.replay(body)
				case "sh":
					for _, command := range mention.FindAllStringSubmatch(body, -1) {
						own, _, _ := strings.Cut(command[2], "$(")
						s.says(s.run(append(strings.Fields(command[1]), "--help")...), append(longFlag.FindAllString(own, -1), "sluice "+command[1])...)
					}
				}
			}
			for _, target := range link.FindAllStringSubmatch(text, -1) {
				path := filepath.Join(filepath.Dir(page), cmp.Or(target[1], filepath.Base(page)))
				if _, err := os.Stat(path); err != nil {
					t.Error(err)
				} else if target[2] != "" && !slices.Contains(anchors(path), target[2]) {
					t.Errorf("%s has no heading for #%s", path, target[2])
				}
			}
		})
	}
}

// anchors returns the names by which links reach a page's headings.
func anchors(page string) (names []string) {
	for _, h := range headline.FindAllStringSubmatch(codeBlock.ReplaceAllString(string(must(os.ReadFile(page))), ""), -1) {
		names = append(names, strings.ReplaceAll(notInSlug.ReplaceAllString(strings.ToLower(h[1]), ""), " ", "-"))
	}
	return names
}

// replay runs a transcript. The first command that needs a server starts one, with the policy that
// the page has saved as fleet.yaml and an agent on both firewalls.
func (s *site) replay(transcript string) {
	for _, exchange := range strings.Split("\n"+transcript, "\n$ ")[1:] {
		line, want, _ := strings.Cut(exchange, "\n")
		if _, err := os.Stat(s.Path("fleet.yaml")); err == nil && s.server == nil {
			s.serve()
			s.run("apply", "fleet.yaml", "--yes")
			s.agent(s.edge, s.core)
			s.await(lab.Settled(2))
		}
		var out strings.Builder
		cmd := s.Command(s.t.Context())
		cmd.Path, cmd.Args, cmd.Stdout, cmd.Stderr = "/bin/sh", []string{"sh", "-c", line}, &out, &out
		_ = s.Control.Run(cmd) // A page may show a refusal.
		pattern := strings.NewReplacer(`\.\.\.`+"\n", `.*`, `\.\.\.`, `.*`).Replace(regexp.QuoteMeta(strings.TrimSpace(want)))
		if got := strings.TrimSpace(out.String()); !regexp.MustCompile(`(?s)^` + pattern + `$`).MatchString(got) {
			s.t.Errorf("$ %s\nprints:\n%s\nbut the page shows:\n%s", line, got, want)
		}
	}
}
