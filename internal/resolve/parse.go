package resolve

import (
	"bufio"
	"bytes"
	"cmp"
	"compress/gzip"
	"errors"
	"fmt"
	"io"
	"net/netip"
	"slices"
	"strconv"
	"strings"

	"go4.org/netipx"
	"golang.org/x/text/encoding/unicode"
	"golang.org/x/text/transform"

	"sluice/internal/addrset"
)

// limits bound the memory and the time that one source can take.
type limits struct {
	bytes int64
	// ranges counts the entries that are read in full. lines also counts those that are skipped.
	ranges, lines int
	// document and items bound one JSON value, which unlike a list of lines has to be held whole.
	document int64
	items    int
}

var sourceLimits = limits{bytes: 256 << 20, ranges: 2_000_000, lines: 10_000_000, document: 32 << 20, items: 1_000_000}

const (
	maxLine     = 64 << 10
	maxHeadings = 5
)

// entry is one range that a source lists.
type entry struct {
	addrset.Range
	// asn is the range's origin, in an ASN source.
	asn uint32
	// attributes is what a feed says about the range, for filters.
	attributes map[string]string
}

// parser reads a source, whichever of the known formats it is in.
type parser struct {
	limits limits
	// wants is nil for a feed. For an ASN source it picks the rows that are worth reading in full.
	wants func(asn uint32) bool
	emit  func(entry)
	// published is the source's own version number, if it has one.
	published int64
	ranges    int
	// headings counts the lines above a table's first row, and inTable says that the row has come.
	headings int
	inTable  bool
}

// bounded is a reader that fails, and does not merely end, past a number of bytes.
type bounded struct {
	io.Reader
	left int64
	over error
}

func (b *bounded) Read(p []byte) (int, error) {
	if b.left < 0 {
		return 0, b.over
	}
	n, err := b.Reader.Read(p)
	if b.left -= int64(n); b.left < 0 {
		return 0, b.over
	}
	return n, err
}

func (p *parser) parse(source io.Reader) error {
	tooLarge := fmt.Errorf("it is larger than the limit of %d MiB unpacked", p.limits.bytes>>20)
	raw := bufio.NewReader(&bounded{source, p.limits.bytes, tooLarge})
	unpacked := io.Reader(raw)
	magic, err := raw.Peek(2)
	if err != nil && !errors.Is(err, io.EOF) {
		return damaged(err)
	}
	if string(magic) == "\x1f\x8b" {
		zipped, err := gzip.NewReader(raw)
		if err != nil {
			return damaged(err)
		}
		unpacked = &bounded{zipped, p.limits.bytes, tooLarge}
	}
	text := bufio.NewReaderSize(transform.NewReader(unpacked, unicode.BOMOverride(transform.Nop)), maxLine)
	start, err := text.Peek(512)
	if err != nil && !errors.Is(err, io.EOF) {
		return damaged(err)
	}
	switch start = bytes.TrimSpace(start); {
	case bytes.HasPrefix(start, []byte("<")):
		return errors.New("it is an HTML page, not a list")
	case bytes.HasPrefix(start, []byte("{")):
		return damaged(p.parseJSON(text))
	}
	return damaged(p.parseLines(text))
}

func damaged(err error) error {
	if errors.Is(err, io.ErrUnexpectedEOF) || errors.Is(err, gzip.ErrChecksum) {
		return fmt.Errorf("it is truncated or damaged (%w)", err)
	}
	return err
}

func (p *parser) count() error {
	if p.ranges++; p.ranges > p.limits.ranges {
		return fmt.Errorf("it has more than the limit of %d ranges", p.limits.ranges)
	}
	return nil
}

func (p *parser) add(e entry) error {
	err := p.count()
	if err == nil {
		p.emit(e)
	}
	return err
}

func (p *parser) tooManyLines() error {
	return fmt.Errorf("it has more than the limit of %d lines", p.limits.lines)
}

func (p *parser) parseLines(text io.Reader) error {
	lines := bufio.NewScanner(text)
	lines.Buffer(nil, maxLine)
	lines.Split(scanLines)
	number := 0
	for lines.Scan() {
		if number++; number > p.limits.lines {
			return p.tooManyLines()
		}
		line := bytes.TrimSpace(lines.Bytes())
		if len(line) == 0 || line[0] == '#' || line[0] == ';' {
			continue
		}
		var err error
		if p.wants == nil {
			err = p.listLine(string(line))
		} else {
			err = p.tableRow(string(line))
		}
		if err != nil {
			// A cut-off download usually breaks its last line, and the cut is the better explanation.
			return cmp.Or(lines.Err(), fmt.Errorf("line %d: %w", number, err))
		}
	}
	if errors.Is(lines.Err(), bufio.ErrTooLong) {
		return fmt.Errorf("line %d is longer than %d KiB, so this is not a list", number+1, maxLine>>10)
	}
	return lines.Err()
}

// scanLines ends a line at LF, CRLF or a lone CR.
func scanLines(data []byte, atEOF bool) (int, []byte, error) {
	i := bytes.IndexAny(data, "\r\n")
	switch {
	case i >= 0 && data[i] == '\r' && i+1 < len(data) && data[i+1] == '\n':
		return i + 2, data[:i], nil
	case i >= 0 && (data[i] == '\n' || i+1 < len(data) || atEOF):
		return i + 1, data[:i], nil
	case atEOF && len(data) > 0:
		return len(data), data, nil
	}
	return 0, nil, nil
}

// listLine reads an address, a prefix or a range. A comment or further columns may follow it.
func (p *parser) listLine(line string) error {
	line, _, _ = strings.Cut(line, "#")
	if before, _, ok := strings.Cut(line, ";"); ok && strings.TrimSpace(before) != before {
		line = before // After a space it starts a comment. Otherwise it may as well separate columns.
	}
	fields := strings.FieldsFunc(line, func(r rune) bool { return strings.ContainsRune(" \t,;\"\u00a0", r) })
	if len(fields) >= 3 && fields[1] == "-" {
		if _, err := lenientAddr(fields[2]); err == nil {
			fields = append([]string{fields[0] + "-" + fields[2]}, fields[3:]...)
		}
	}
	if len(fields) == 0 {
		return nil
	}
	r, err := lenientRange(fields[0])
	if err != nil {
		return err
	}
	for _, field := range fields[1:] {
		// It could be a range's end, a netmask or another entry, and a guess would be wrong for two of them.
		if _, err := lenientRange(strings.Trim(field, "-")); err == nil || field[0] == '/' {
			return fmt.Errorf("%s is followed by %s; a line must hold one address, prefix or range like FIRST-LAST", excerpt(fields[0]), excerpt(field))
		}
	}
	return p.add(entry{Range: r})
}

// tableRow reads "first,last,asn,organisation", the same with tabs as iptoasn has it, or bgp.tools' "prefix asn".
func (p *parser) tableRow(line string) error {
	var fields []string
	if i := strings.IndexAny(line, "\t,;"); i >= 0 {
		fields = strings.SplitN(line, line[i:i+1], 4)
	} else {
		fields = strings.Fields(line)
	}
	// A cell that was cut at a separator inside its quotes, like "64,500", must not pass for its first part.
	cut := slices.IndexFunc(fields, func(field string) bool { return strings.Count(field, `"`)%2 == 1 })
	for i, field := range fields {
		fields[i] = strings.Trim(field, " \t\"")
	}
	column := 2
	if strings.Contains(fields[0], "/") {
		column = 1
	}
	if strings.Join(fields, "") == "" {
		return nil
	}
	if !p.inTable && p.headings < maxHeadings && !slices.ContainsFunc(fields, isRange) {
		p.headings++
		return nil
	}
	if p.inTable = true; len(fields) <= column || cut >= 0 && cut <= column {
		return fmt.Errorf("%s is not a row of first,last,asn,organisation", excerpt(line))
	}
	asn, err := strconv.ParseUint(strings.TrimPrefix(strings.ToUpper(fields[column]), "AS"), 10, 32)
	if err != nil {
		return fmt.Errorf("%s is not an AS number", excerpt(fields[column]))
	}
	if !p.wants(uint32(asn)) {
		return nil
	}
	r, err := lenientRange(strings.Join([]string{dotted(fields[0]), dotted(fields[1])}[:column], "-"))
	if err != nil {
		return fmt.Errorf("%w; the columns must be first,last,asn or prefix,asn", err)
	}
	return p.add(entry{Range: r, asn: uint32(asn)})
}

func isRange(cell string) bool {
	_, err := lenientRange(dotted(cell))
	return err == nil
}

// dotted spells out an IPv4 address that a table gives as one number.
func dotted(text string) string {
	n, err := strconv.ParseUint(text, 10, 32)
	if err != nil {
		return text
	}
	return netip.AddrFrom4([4]byte{byte(n >> 24), byte(n >> 16), byte(n >> 8), byte(n)}).String()
}

// lenientRange reads what publishers write, which unlike a policy cannot be sent back for mending:
// host bits are masked, and IPv4-mapped addresses are IPv4.
func lenientRange(text string) (addrset.Range, error) {
	if first, last, ok := strings.Cut(text, "-"); ok {
		from, fromErr := lenientAddr(first)
		to, toErr := lenientAddr(last)
		if r := netipx.IPRangeFrom(from, to); fromErr == nil && toErr == nil && r.IsValid() {
			return r, nil
		}
	} else if strings.Contains(text, "/") {
		const mappedBits = 96
		prefix, err := netip.ParsePrefix(text)
		// Lists of bogons name the whole mapped block, and do not mean all of IPv4 by it.
		if prefix.Addr().Is4In6() && prefix.Bits() > mappedBits {
			prefix = netip.PrefixFrom(prefix.Addr().Unmap(), prefix.Bits()-mappedBits)
		}
		if err == nil && prefix.IsValid() {
			return netipx.RangeOfPrefix(prefix), nil
		}
	} else if addr, err := lenientAddr(text); err == nil {
		return netipx.IPRangeFrom(addr, addr), nil
	}
	return addrset.Range{}, fmt.Errorf("%s is not an address, a prefix or a range", excerpt(text))
}

func lenientAddr(text string) (netip.Addr, error) {
	addr, err := netip.ParseAddr(text)
	return addr.WithZone("").Unmap(), err
}

func excerpt(text string) string { return fmt.Sprintf("%.48q", text) }
