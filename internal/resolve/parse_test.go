package resolve

import (
	"errors"
	"io"
	"strings"
	"testing"

	"sluice/internal/addrset"
	"sluice/internal/live"
)

const (
	awsSample = `{"syncToken":"1900000000","createDate":"2030-03-17-17-46-40","prefixes":[
{"ip_prefix":"192.0.2.9/24","region":"north-1","network_border_group":"north-1","service":"AMAZON"},
{"ip_prefix":"192.0.2.0/25","region":"north-1","network_border_group":"north-1-a","service":"EC2"},
{"ip_prefix":"198.51.100.0/24","region":"GLOBAL","network_border_group":"GLOBAL","service":"CLOUDFRONT"}],
"ipv6_prefixes":[{"ipv6_prefix":"2001:db8::/40","region":"GLOBAL","network_border_group":"GLOBAL","service":"CLOUDFRONT"}]}`
	cloudflareSample = `{"result":{"ipv4_cidrs":["192.0.2.0/24"],"ipv6_cidrs":["2001:db8::/32"],"jdcloud_cidrs":["203.0.113.0/24"],"etag":"e"},"success":true,"errors":[]}`
	dropEntries      = `{"cidr":"192.0.2.0/24","sblid":"SBL1","rir":"arin"}` + "\n" + `{"cidr":"203.0.113.0/24","sblid":"SBL2","rir":"apnic"}` + "\n"
	dropEnd          = `{"type":"metadata","timestamp":1900000000,"size":100,"records":2,"copyright":"c","terms":"t"}` + "\n"
	ripestatSample   = `{"status":"ok","status_code":200,"process_time":9,"messages":[["info","hello"]],"data":{"resource":"64500","prefixes":[
{"prefix":"192.0.2.0/24","timelines":[{"starttime":"2030-03-01T00:00:00","endtime":"2030-03-02T00:00:00"},{"starttime":"2030-03-09T00:00:00","endtime":"2030-03-15T00:00:00"}]},
{"prefix":"198.51.100.0/24","timelines":[{"starttime":"2030-03-01T00:00:00","endtime":"2030-03-14T16:00:00"}]},
{"prefix":"2001:db8::/32","timelines":[{"starttime":"2030-03-01T00:00:00","endtime":"2030-03-15T00:00:00"}]}],
"query_starttime":"2030-03-01T00:00:00","query_endtime":"2030-03-15T00:00:00"}}`
	iptoasnSample = "192.0.2.0\t192.0.2.99\t64500\tUS\tEXAMPLE Example, Inc.\n192.0.2.100\t192.0.2.200\t64500\tNone\t\"odd\n" +
		"198.51.100.0\t198.51.100.255\t645001\tUS\t64500\n203.0.113.0\t203.0.113.255\t0\tNone\tNot routed\n2001:db8::\t2001:db8::ff\t64500\tDE\tx\n"
)

type sample struct{ content, members, problem string }

var feedSamples = map[string]sample{
	"comments":          {"# head\n\n192.0.2.1 # one\n; two\n\t192.0.2.3;three\n192.0.2.5 ; near 192.0.2.9", "192.0.2.1 192.0.2.3 192.0.2.5", ""},
	"BOM and CRLF":      {"\ufeff192.0.2.1\r\n192.0.2.3\r192.0.2.5\r\n", "192.0.2.1 192.0.2.3 192.0.2.5", ""},
	"UTF-16":            {"\xff\xfe:\x00:\x001\x00\r\x00\n\x00", "::1", ""},
	"ranges":            {"192.0.2.1-192.0.2.9\n192.0.2.5 - 192.0.2.20\n192.0.2.21", "192.0.2.1-192.0.2.21", ""},
	"columns":           {"192.0.2.1\t7\n\"192.0.2.3\",scanner\n,,\n", "192.0.2.1 192.0.2.3", ""},
	"host bits":         {"192.0.2.77/24\n2001:DB8::1/32", "192.0.2.0/24 2001:db8::/32", ""},
	"mapped":            {"::ffff:192.0.2.1\n::ffff:203.0.113.0/120", "192.0.2.1 203.0.113.0/24", ""},
	"the mapped block":  {"::ffff:0:0/96", "::ffff:0:0/96", ""},
	"gzip":              {zipped("192.0.2.1\n") + zipped("192.0.2.3\n"), "192.0.2.1 192.0.2.3", ""},
	"drop.txt":          {"; DROP\n; Expires: soon\n192.0.2.0/24 ; SBL1\n; EOF\n", "192.0.2.0/24", ""},
	"Spamhaus":          {dropEntries + dropEnd, "192.0.2.0/24 203.0.113.0/24", ""},
	"AWS":               {awsSample, "192.0.2.0/24 198.51.100.0/24 2001:db8::/40", ""},
	"Cloudflare":        {cloudflareSample, "192.0.2.0/24 203.0.113.0/24 2001:db8::/32", ""},
	"bad line":          {"192.0.2.1\r\n\r\n192.0.2.256\r\n", "", `line 3: "192.0.2.256" is not`},
	"backwards":         {"192.0.2.9-192.0.2.1", "", "line 1"},
	"two families":      {"192.0.2.9-2001:db8::", "", "line 1"},
	"netmask":           {"192.0.2.0 255.255.255.0", "", "is followed by"},
	"detached length":   {"192.0.2.0 /24", "", "is followed by"},
	"semicolon columns": {"192.0.2.0;192.0.2.255", "", "is followed by"},
	"long line":         {strings.Repeat("x", maxLine+1), "", "line 1 is longer"},
	"Spamhaus cut":      {dropEntries, "", "truncated"},
	"AWS cut":           {awsSample[:200], "", "truncated"},
	"Cloudflare fails":  {`{"result":null,"success":false}`, "", "reports a failure"},
	"other JSON":        {`{"message":"slow down"}`, "", "not the format"},
}

var tableSamples = map[string]sample{
	"RIPEstat":    {ripestatSample, "192.0.2.0/24 2001:db8::/32", ""},
	"iptoasn":     {zipped(iptoasnSample), "192.0.2.0-192.0.2.200 2001:db8::/120", ""},
	"iptoasn u32": {"3221225984\t3221226239\t64500\tUS\tx\n1\t2\t645001\tUS\tx\n", "192.0.2.0/24", ""},
	"table.txt":   {"192.0.2.0/24 64501\n192.0.2.0/24 64500\n192.0.2.0/25 64500\n10.0.0.0/8 645001\n2001:db8::/32  64500\n", "192.0.2.0/24 2001:db8::/32", ""},
	"table.jsonl": {`{"CIDR":"192.0.2.0/24","ASN":64500,"Hits":9}` + "\n" + `{"CIDR":"10.0.0.0/8","ASN":645001,"Hits":9}`, "192.0.2.0/24", ""},
	"CSV":         {"192.0.2.0,192.0.2.9,64500,\"Example, Inc.\"\n10.0.0.0,10.0.0.9,6450,x\n", "192.0.2.0-192.0.2.9", ""},
	"spreadsheet": {"sep=;\nOur networks\n;;;\nfirst;last;asn;organisation\n\"192.0.2.0\"; 192.0.2.9;AS64500;x\n", "192.0.2.0-192.0.2.9", ""},

	"maintenance":   {`{"status":"maintenance","data":{}}`, "", `status "maintenance"`},
	"another AS":    {strings.Replace(ripestatSample, "64500", "645001", 1), "", "no address"},
	"bad first row": {"192.0.2.0/24 x\n10.0.0.0/8 64500\n", "", `line 1: "x" is not an AS number`},
	"thousands":     {"192.0.2.0,192.0.2.9,\"64,500\",x\n", "", "line 1"},
	"column order":  {"x,192.0.2.0,64500,192.0.2.9\n", "", "the columns must be"},
	"cut row":       {"192.0.2.0,192.0.2.9,64500,x\n10.0.0.0,10.0", "", "line 2"},
	"prose":         {strings.Repeat("try again later\n", 9), "", "line 6"},
	"a feed":        {awsSample, "", "neither RIPEstat's"},
}

func TestFormats(t *testing.T) {
	for name, s := range feedSamples {
		t.Run("feed/"+name, func(t *testing.T) { expect(t, load(t, group(live.Feed, "list"), s.content), s.members, s.problem) })
	}
	for name, s := range tableSamples {
		t.Run("asn/"+name, func(t *testing.T) { expect(t, load(t, group(live.ASN, "AS64500"), s.content), s.members, s.problem) })
	}
}

func TestFilters(t *testing.T) {
	for _, c := range []struct {
		filter, except live.Filter
		sample
	}{
		{live.Filter{"service": {"cloudfront"}}, nil, sample{awsSample, "198.51.100.0/24 2001:db8::/40", ""}},
		{live.Filter{"service": {"EC2", "CLOUDFRONT"}, "family": {"ipv4"}}, nil, sample{awsSample, "192.0.2.0/25 198.51.100.0/24", ""}},
		{live.Filter{"region": {"north-1"}}, live.Filter{"service": {"EC2"}}, sample{awsSample, "192.0.2.128/25", ""}},
		{live.Filter{"network_border_group": {"north-1-a"}}, nil, sample{awsSample, "192.0.2.0/25", ""}},
		{nil, live.Filter{"network": {"jdcloud"}}, sample{cloudflareSample, "192.0.2.0/24 2001:db8::/32", ""}},
		{live.Filter{"rir": {"apnic"}}, nil, sample{dropEntries + dropEnd, "203.0.113.0/24", ""}},
		{live.Filter{"family": {"ipv6"}}, nil, sample{"192.0.2.1\n::1", "::1", ""}},
		{live.Filter{"service": {"misspelt"}}, nil, sample{awsSample, "", "no address"}},
		{nil, live.Filter{"service": {"EC2"}}, sample{"192.0.2.1", "", "no service to filter by"}},
	} {
		g := group(live.Feed, "list")
		g.Spec.Filter, g.Spec.Except = c.filter, c.except
		expect(t, load(t, g, c.content), c.members, c.problem)
	}
}

func TestVersionsAreCompared(t *testing.T) {
	for _, content := range []string{awsSample, dropEntries + dropEnd} {
		g := load(t, group(live.Feed, "list"), content)
		expect(t, load(t, g, strings.Replace(content, "1900000000", "1800000000", 1)), g.Members.String(), "older version")
	}
}

var smallLimits = limits{bytes: 1 << 20, ranges: 1000, lines: 20_000, document: 1 << 18, items: 5000}

// endless repeats a text, and fails well past the limits.
type endless struct {
	text string
	read int
}

func (e *endless) Read(p []byte) (int, error) {
	if e.read > 2*int(smallLimits.bytes) {
		return 0, errors.New("no limit stopped the parser")
	}
	n := copy(p, e.text[e.read%len(e.text):])
	e.read += n
	return n, nil
}

func TestLimitsStopAnEndlessSource(t *testing.T) {
	comment := "#" + strings.Repeat("x", 999) + "\n"
	for name, c := range map[string]struct {
		start, repeat, problem string
		table                  bool
	}{
		"comments":       {"", comment, "1 MiB unpacked", false},
		"gzip":           {"", zipped(strings.Repeat(comment, 100)), "1 MiB unpacked", false},
		"empty gzip":     {"", zipped(""), "1 MiB unpacked", false},
		"blank lines":    {"", "\n", "20000 lines", false},
		"ranges":         {"", "192.0.2.1\n", "1000 ranges", false},
		"JSON lines":     {"", dropEntries, "1000 ranges", false},
		"metadata":       {"", dropEnd, "1000 ranges", false},
		"one JSON value": {`{"a":"`, "xxxxxxxx", "JSON value 1: it is larger", false},
		"JSON items":     {`{"prefixes":[`, "{},", "5000 items", false},
		"rows":           {"", "::/9 64500\n", "1000 ranges", true},
		"other rows":     {"", "::/9 1\n", "20000 lines", true},
		"other JSON":     {"", `{"CIDR":"::/9","ASN":1}`, "20000 lines", true},
	} {
		p := parser{limits: smallLimits, emit: func(entry) {}}
		if c.table {
			p.wants = func(asn uint32) bool { return asn == 64500 }
		}
		if err := p.parse(io.MultiReader(strings.NewReader(c.start), &endless{text: c.repeat})); err == nil || !strings.Contains(err.Error(), c.problem) {
			t.Errorf("%s: got %v, want %q", name, err, c.problem)
		}
	}
}

// fuzz checks that whatever is read is valid, can be stored, and is the same under gzip.
func fuzz(f *testing.F, seeds map[string]sample, wants func(uint32) bool) {
	for _, s := range seeds {
		if len(s.content) < maxLine {
			f.Add(s.content)
		}
	}
	f.Fuzz(func(t *testing.T, content string) {
		read := func(content string) (addrset.Set, error) {
			var ranges []addrset.Range
			p := parser{limits: smallLimits, wants: wants, emit: func(e entry) {
				if ranges = append(ranges, e.Range); !e.IsValid() {
					t.Fatalf("emitted the invalid range %v", e.Range)
				}
			}}
			err := p.parse(strings.NewReader(content))
			return addrset.New(ranges...), err
		}
		set, err := read(content)
		if err != nil {
			return
		}
		var stored addrset.Set
		if err := stored.UnmarshalText([]byte(set.String())); err != nil || !stored.Equal(set) {
			t.Errorf("%v is stored as %v, %v", set, stored, err)
		}
		if packed, err := read(zipped(content)); !strings.HasPrefix(content, "\x1f\x8b") && (err != nil || !packed.Equal(set)) {
			t.Errorf("%v, but with gzip %v, %v", set, packed, err)
		}
	})
}

func FuzzFeed(f *testing.F) { fuzz(f, feedSamples, nil) }

func FuzzASNTable(f *testing.F) { fuzz(f, tableSamples, func(asn uint32) bool { return asn%2 == 0 }) }
