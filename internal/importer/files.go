package importer

import (
	"errors"
	"fmt"
	"io"
	"io/fs"
	"os"
	"strings"
	"syscall"
	"unicode"
	"unicode/utf8"

	"golang.org/x/text/encoding/charmap"
	textunicode "golang.org/x/text/encoding/unicode"
	"golang.org/x/text/transform"
)

// Files returns the bytes of a file, or an error that is fs.ErrNotExist. It is all the I/O that a reader does.
type Files func(path string) ([]byte, error)

const maxFileBytes = 16 << 20

// Disk reads regular files of this machine. A configuration may name any path, such as a pipe or a device.
func Disk(path string) ([]byte, error) {
	info, err := os.Stat(path)
	switch {
	case errors.Is(err, syscall.ENOTDIR):
		return nil, fmt.Errorf("%s: %w", path, fs.ErrNotExist)
	case err != nil:
		return nil, err
	case !info.Mode().IsRegular():
		return nil, fmt.Errorf("%s is not a regular file", path)
	}
	f, err := os.Open(path)
	if err != nil {
		return nil, err
	}
	defer func() { _ = f.Close() }()
	data, err := io.ReadAll(io.LimitReader(f, maxFileBytes+1))
	if len(data) > maxFileBytes {
		return nil, fmt.Errorf("%s is larger than %d MiB", path, maxFileBytes>>20)
	}
	return data, err
}

// Lines returns a file's lines, however an editor saved them. Text that is not Unicode is taken as Latin-1.
func (read Files) Lines(path string) ([]string, error) {
	data, err := read(path)
	if errors.Is(err, fs.ErrPermission) {
		return nil, fmt.Errorf("%w; run the import as root, or on a copy that you can read", err)
	}
	if err != nil {
		return nil, err
	}
	if data, _, err = transform.Bytes(textunicode.BOMOverride(transform.Nop), data); err != nil {
		return nil, fmt.Errorf("%s: the file's encoding is broken; save it as UTF-8", path)
	}
	lines := strings.Split(strings.NewReplacer("\r\n", "\n").Replace(string(data)), "\n")
	if len(lines) == 1 && strings.Contains(lines[0], "\r") {
		return nil, fmt.Errorf("%s: its lines end in carriage returns alone, so the firewall reads it as one line; save it with line feeds", path)
	}
	for i, line := range lines {
		if !utf8.ValidString(line) {
			lines[i], _ = charmap.ISO8859_1.NewDecoder().String(line) // Every byte is a character.
		}
	}
	return lines, nil
}

// plainText returns text as one line of visible characters, which can end no comment and steer no terminal.
func plainText(text string) string {
	return strings.Join(strings.Fields(strings.Map(func(r rune) rune {
		if !unicode.IsSpace(r) && (!unicode.IsGraphic(r) || r == utf8.RuneError) {
			return '?'
		}
		return r
	}, text)), " ")
}

// Remark returns the text of a comment, without the marks around it. It is empty for a ruler.
func Remark(comment string) string {
	if strings.Trim(comment, "#-=*_ \t") == "" {
		return ""
	}
	return plainText(strings.Trim(comment, "# \t"))
}
