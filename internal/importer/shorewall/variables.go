package shorewall

import (
	"cmp"
	"errors"
	"fmt"
	"path/filepath"
	"regexp"
	"strconv"
	"strings"

	"sluice/internal/importer"
)

type variable struct {
	text string
	at   importer.Pos
	// unknown says why the value cannot be told.
	unknown error
}

// maxText bounds what variables that refer to each other can grow to.
const maxText = 1 << 20

var (
	reference = regexp.MustCompile(`\$(?:\{(\w+)\}|(\d+|[A-Za-z_]\w*))`)
	argument  = regexp.MustCompile(`@(?:\{(\d+)\}|(\d+))`)
	errLong   = errors.New("its variables make the line longer than a megabyte; check whether they repeat each other")
)

// lookUp returns a variable's value, and whether it is set.
func (s *scanner) lookUp(name string) (string, bool, error) {
	if n, err := strconv.Atoi(name); err == nil {
		if n < 1 || n > len(s.arguments) || s.arguments[n-1] == "" {
			return "-", s.arguments != nil, nil
		}
		return s.arguments[n-1], true, nil
	}
	v, set := s.variables[name]
	if !set {
		if v, set = s.settings[name]; strings.EqualFold(v.text, "no") {
			v.text = "" // Shorewall keeps a setting that is off as nothing.
		}
	}
	if v.unknown != nil {
		return "", true, fmt.Errorf("$%s is not known without running what sets it at %s; give it a plain value there", name, v.at)
	}
	return v.text, set, nil
}

func (s *scanner) expand(text string) (_ string, err error) {
	if s.arguments != nil {
		text = argument.ReplaceAllString(text, "$${$1$2}")
	}
	length := len(text)
	text = reference.ReplaceAllStringFunc(text, func(ref string) string {
		value, set, unknown := s.lookUp(strings.Trim(ref, "${}"))
		if !set && !s.enabled("IGNOREUNKNOWNVARIABLES") {
			unknown = fmt.Errorf("%s is not set; set it in %s", ref, filepath.Join(s.dir, "params"))
		}
		if length += len(value); length > maxText {
			value, unknown = "", errLong
		}
		err = cmp.Or(err, unknown)
		return value
	})
	return text, err
}

// shell reads the assignments of a shell script, and nothing else of it.
type shell struct {
	*config
	into map[string]variable
	// nesting counts the open compound commands. What is assigned within one may or may not happen.
	nesting int
}

var (
	assignment = regexp.MustCompile(`^(?:export\s+|readonly\s+)?([A-Za-z_]\w*)=`)
	anyAssign  = regexp.MustCompile(`\b([A-Za-z_]\w*)\+?=|\b(?:unset|read|for)\s+([A-Za-z_]\w*)`)
	sourcing   = regexp.MustCompile(`^(?:\??INCLUDE|\.|source)\s+(.*)$`)
	harmless   = regexp.MustCompile(`^(export(\s+\w+)+|set [-+]a|:|true)\s*(#.*)?$`)
	opening    = regexp.MustCompile(`(?:^|[;&|]|\b(?:then|do|else)\s)\s*(if|case|for|while|until)\s|\{\s*$|\)\s*\{`)
	closing    = regexp.MustCompile(`(?:^|;)\s*(fi\b|esac\b|done\b|\})`)
	parameter  = regexp.MustCompile(`^\$(?:\{([A-Za-z_]\w*)(?:(:?-)([^${}"'` + "`" + `]*))?\}|([A-Za-z_]\w*))`)
	errShell   = errors.New("the shell is never run")
)

func (sh *shell) read(path string, depth int) {
	lines := sh.open(path, depth)
	var above remarks
	for i := 0; i < len(lines) && sh.fatal == nil; i++ {
		at, text := importer.Pos{File: path, Line: i + 1}, strings.TrimSpace(lines[i])
		if text == "" || text[0] == '#' || harmless.MatchString(text) {
			above.add(text)
			continue
		}
		for joined := 0; unfinished(text) && i+1 < len(lines) && joined < 10_000 && len(text) < maxText; joined++ {
			i++
			text += "\n" + lines[i]
		}
		origin := importer.Origin{Pos: at, Remarks: above.take()}
		if m := sourcing.FindStringSubmatch(text); m != nil && sh.nesting == 0 {
			if name, _, err := sh.word(m[1]); err == nil && sh.find(name) != "" {
				sh.read(sh.find(name), depth+1)
				continue
			}
		}
		if sh.nesting > 0 || !sh.assign(origin, text) {
			sh.skip(at, text)
		}
	}
}

// unfinished reports whether a command goes on in the next line.
func unfinished(text string) bool {
	var quote byte
	for i := 0; i < len(text); i++ {
		switch c := text[i]; {
		case c == '\\' && quote != '\'':
			if i++; i == len(text) {
				return true
			}
		case c == quote:
			quote = 0
		case quote == 0 && (c == '"' || c == '\''):
			quote = c
		case quote == 0 && c == '#' && i > 0 && (text[i-1] == ' ' || text[i-1] == '\t'):
			return false
		}
	}
	return quote != 0
}

// assign carries out a line that has only assignments.
func (sh *shell) assign(origin importer.Origin, text string) bool {
	for text != "" && text[0] != '#' {
		m := assignment.FindStringSubmatch(text)
		if m == nil {
			return false
		}
		value, rest, err := sh.word(text[len(m[0]):])
		if errors.Is(err, errShell) {
			return false
		}
		sh.into[m[1]] = variable{value, origin.Pos, err}
		text = strings.TrimLeft(rest, " \t;")
		if addrs, names, bad := sh.addresses(value); bad == nil && names == nil && value != "" && !strings.Contains(value, "!") {
			if strings.HasPrefix(text, "#") {
				origin.Comment = importer.Remark(text)
			}
			sh.addGroup(importer.Group{Origin: origin, Name: m[1], Addrs: addrs})
		}
	}
	return true
}

// skip reports a command, and forgets whatever it may set.
func (sh *shell) skip(at importer.Pos, text string) {
	if sh.nesting == 0 {
		effect := importer.Denial
		if assignment.MatchString(text) {
			effect = importer.Feature // The lines that need the value are listed for themselves.
		}
		sh.Report(at, effect, "%v, so what this sets is not known; write plain assignments such as NAME=value", errShell)
	}
	sh.nesting = max(0, sh.nesting+len(opening.FindAllString(text, -1))-len(closing.FindAllString(text, -1)))
	for _, m := range anyAssign.FindAllStringSubmatch(text, -1) {
		sh.into[m[1]+m[2]] = variable{at: at, unknown: errShell}
	}
}

var errUnknownValue = errors.New("it uses a value that is not known")

// word reads one word as the shell would, if that takes only quotes and variables.
func (sh *shell) word(text string) (_, rest string, err error) {
	var out strings.Builder
	var quote byte
	for ; text != "" && out.Len() <= maxText; text = text[1:] {
		switch c := text[0]; {
		case c == quote && quote != 0:
			quote = 0
		case quote == '\'':
			out.WriteByte(c)
		case c == '\\' && len(text) > 1 && (quote == 0 || strings.IndexByte("\n\"\\$`", text[1]) >= 0):
			if text = text[1:]; text[0] != '\n' {
				out.WriteByte(text[0])
			}
		case c == '$':
			m := parameter.FindStringSubmatch(text)
			if m == nil {
				return "", "", errShell
			}
			v, set := sh.into[m[1]+m[4]]
			if !set {
				v, set = sh.variables[m[1]+m[4]]
			}
			if v.unknown != nil || !set && m[2] == "" {
				err = errUnknownValue // One that is not set here may come from the environment.
			} else if !set || m[2] == ":-" && v.text == "" {
				v.text = m[3]
			}
			out.WriteString(v.text)
			text = text[len(m[0])-1:]
		case c == '`' || quote == 0 && strings.IndexByte("()<>|&", c) >= 0:
			return "", "", errShell
		case quote == 0 && (c == '"' || c == '\''):
			quote = c
		case quote == 0 && strings.IndexByte(" \t;", c) >= 0:
			return out.String(), text, err
		default:
			out.WriteByte(c)
		}
	}
	if quote != 0 || text != "" {
		return "", "", errShell
	}
	return out.String(), "", err
}

func (c *config) readParams() {
	if path := c.find("params"); path != "" {
		(&shell{config: c, into: c.variables}).read(path, 0)
	}
}

// addGroup offers a name for some addresses. The two families share a group of the same name.
func (c *config) addGroup(g importer.Group) {
	for i, known := range c.Groups {
		if strings.EqualFold(known.Name, g.Name) && c.family.Part(known.Addrs).IsZero() {
			c.Groups[i].Addrs = known.Addrs.Union(g.Addrs)
			return
		}
	}
	c.Groups = append(c.Groups, g)
}
