package policy

import (
	"bytes"
	"errors"
	"io"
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
	file := File{name, string(data)}
	if problem := file.checkCharacters(); problem != nil {
		return File{}, Problems{*problem}
	}
	return file, nil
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
		switch line := lines[problem.Line-1]; {
		case strings.HasPrefix(strings.TrimLeft(line, " "), "\t"):
			problem.Remedy = "indent with spaces, not tabs"
		case strings.Contains(line, " *") || strings.Contains(line, "[*"):
			problem.Remedy += ", and put a value that starts with * in quotes"
		}
	}
	return &problem
}
