package policy

import (
	"bytes"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"regexp"
	"strings"
	"unicode"
	"unicode/utf8"

	"go.yaml.in/yaml/v4"
	textunicode "golang.org/x/text/encoding/unicode"
	"golang.org/x/text/transform"
)

// File is one file of a policy.
type File struct {
	Name string `json:"name"`
	Text string `json:"text"`
}

// NewFile decodes a file as editors save it: UTF-8, or UTF-16 with a byte order mark.
func NewFile(name string, data []byte) (File, error) {
	data, _, err := transform.Bytes(textunicode.BOMOverride(transform.Nop), data)
	if err != nil {
		return File{}, Problems{{Pos{name, 1, 1}, "the file's encoding is broken", "save it as UTF-8"}}
	}
	if json.Valid(data) {
		data = jsonEscape.ReplaceAllFunc(data, joinSurrogates)
	}
	file := File{name, string(data)}
	if problem := file.checkCharacters(); problem != nil {
		return File{}, Problems{*problem}
	}
	return file, nil
}

// jsonEscape matches an escaped backslash, or the pair of escapes that JSON uses for an emoji and YAML refuses.
var jsonEscape = regexp.MustCompile(`\\\\|\\u[dD][89abAB]\w\w\\u[dD][c-fC-F]\w\w`)

func joinSurrogates(escape []byte) []byte {
	var text string
	if json.Unmarshal([]byte(`"`+string(escape)+`"`), &text) != nil || text == `\` {
		return escape
	}
	return []byte(text)
}

// checkCharacters places what the YAML reader would refuse without a position.
func (f File) checkCharacters() *Problem {
	pos := Pos{f.Name, 1, 1}
	for _, r := range f.Text {
		switch {
		case r == '\n':
			pos.Line, pos.Column = pos.Line+1, 0
		case r == utf8.RuneError:
			return &Problem{pos, "this is not UTF-8 text", "save the file as UTF-8"}
		case unicode.IsControl(r) && r != '\r' && r != '\t':
			return &Problem{pos, "the text has a control character here", "delete it, and save the file as UTF-8"}
		}
		pos.Column++
	}
	return nil
}

// Join returns the files as one text that means the same.
func Join(files []File) string {
	if len(files) == 1 {
		return files[0].Text
	}
	var out strings.Builder
	for _, f := range files {
		out.WriteString("--- # " + strings.Join(strings.Fields(f.Name), " ") + "\n" + strings.TrimRight(f.Text, "\n") + "\n")
	}
	return out.String()
}

// maxValues bounds the memory that reading takes, which is a hundred times the text's if values are short.
const maxValues = 3_000_000

// tooMany counts what can start a value, which is quick and needs no memory.
func tooMany(files []File) *Problem {
	count := 0
	for _, f := range files {
		for _, mark := range []string{"\n", "\r", ",", "[", "{", "- -", "? "} {
			count += strings.Count(f.Text, mark)
		}
		if count -= strings.Count(f.Text, "\r\n"); count > maxValues {
			return &Problem{Pos{f.Name, 1, 1}, fmt.Sprintf("this file takes the policy past its limit of %d values", maxValues), "move long address lists into feed groups"}
		}
	}
	return nil
}

// documents returns the root of each YAML document in the file.
func (f File) documents() ([]*yaml.Node, *Problem) {
	if problem := f.checkCharacters(); problem != nil {
		return nil, problem
	}
	var roots []*yaml.Node
	decoder := yaml.NewDecoder(bytes.NewReader([]byte(f.Text)))
	for {
		var doc yaml.Node
		err := decoder.Decode(&doc)
		if errors.Is(err, io.EOF) {
			return roots, nil
		}
		if err != nil {
			return nil, f.syntaxProblem(err)
		}
		roots = append(roots, doc.Content...)
	}
}

func (f File) syntaxProblem(err error) *Problem {
	problem := Problem{Pos{f.Name, 1, 1}, err.Error(), "check the indentation, brackets and quotes here"}
	if load, ok := errors.AsType[*yaml.LoadError](err); ok {
		problem.Line, problem.Column, problem.Message = max(load.Mark.Line, 1), max(load.Mark.Column, 1), load.Message
		if load.ContextMark.Line > 0 && load.ContextMark.Line != load.Mark.Line {
			problem.Remedy += ", and from " + Pos{f.Name, load.ContextMark.Line, load.ContextMark.Column}.String()
		}
	}
	problem.Message = "this is not valid YAML: " + problem.Message
	if lines := strings.Split(f.Text, "\n"); problem.Line <= len(lines) {
		// The reader often stumbles only some lines after the fault.
		for n := problem.Line; n >= 1; n-- {
			if column, message, remedy := pastedIn(lines[n-1]); message != "" {
				return &Problem{Pos{f.Name, n, column}, message, remedy}
			}
		}
		switch line := lines[problem.Line-1]; {
		case strings.HasPrefix(strings.TrimLeft(line, " "), "\t"):
			problem.Remedy = "indent with spaces, not tabs"
		case strings.Contains(line, " *") || strings.Contains(line, "[*"):
			problem.Remedy += ", and put a value that starts with * in quotes"
		}
	}
	return &problem
}

// pastedIn finds what a line brought along from a web page or another language. The message is empty if there is nothing.
func pastedIn(line string) (column int, message, remedy string) {
	text := strings.TrimLeft(line, " \t")
	column = len(line) - len(text) + 1
	code, _, _ := strings.Cut(line, "#")
	switch before, _, found := strings.Cut(code, "\u00a0"); {
	case strings.HasPrefix(text, "```"):
		return column, "this is a Markdown fence", "remove the lines that start with ```"
	case strings.HasPrefix(text, "//"):
		return column, "// does not start a comment here", "write # instead"
	case found && (strings.Trim(before, " -") == "" || strings.HasSuffix(before, ":")):
		return utf8.RuneCountInString(before) + 1, "this is a no-break space", "replace it with a plain space"
	}
	return 0, "", ""
}
