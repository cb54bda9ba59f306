package resolve

import (
	"bytes"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"slices"
	"strconv"
	"strings"
)

// document has the fields that Sluice needs of every JSON format that it knows. Which are set tells the format.
type document struct {
	// AWS ip-ranges.json.
	SyncToken    string      `json:"syncToken"`
	Prefixes     []awsPrefix `json:"prefixes"`
	IPv6Prefixes []awsPrefix `json:"ipv6_prefixes"`

	// Cloudflare's /client/v4/ips.
	Success *bool `json:"success"`
	Result  *struct {
		IPv4    []string `json:"ipv4_cidrs"`
		IPv6    []string `json:"ipv6_cidrs"`
		JDCloud []string `json:"jdcloud_cidrs"`
	} `json:"result"`

	// RIPEstat's announced-prefixes.
	Status string     `json:"status"`
	Data   *announced `json:"data"`

	// One line of Spamhaus DROP, or of bgp.tools' table.jsonl.
	CIDR  string  `json:"cidr"`
	ASN   *uint32 `json:"asn"`
	SBLID string  `json:"sblid"`
	RIR   string  `json:"rir"`
	// Spamhaus ends with a line of type "metadata".
	Type      string `json:"type"`
	Timestamp int64  `json:"timestamp"`
}

type awsPrefix struct {
	IPv4        string `json:"ip_prefix"`
	IPv6        string `json:"ipv6_prefix"`
	Region      string `json:"region"`
	Service     string `json:"service"`
	BorderGroup string `json:"network_border_group"`
}

type announced struct {
	Resource string `json:"resource"`
	QueryEnd string `json:"query_endtime"`
	Prefixes []struct {
		Prefix    string     `json:"prefix"`
		Timelines []timeline `json:"timelines"`
	} `json:"prefixes"`
}

type timeline struct {
	End string `json:"endtime"`
}

// itemBound fails past a number of commas, since a short item can decode to thirty times its size.
type itemBound struct {
	io.Reader
	seen, limit int
}

func (b *itemBound) Read(p []byte) (int, error) {
	n, err := b.Reader.Read(p)
	if b.seen += bytes.Count(p[:n], []byte(",")); b.seen > b.limit {
		return 0, fmt.Errorf("it has more than the limit of %d items", b.limit)
	}
	return n, err
}

func (p *parser) parseJSON(text io.Reader) error {
	items := &itemBound{Reader: text, limit: p.limits.items}
	limit := &bounded{Reader: items, over: fmt.Errorf("it is larger than the limit of %d MiB", p.limits.document>>20)}
	decoder := json.NewDecoder(limit)
	unfinished := false
	for n := 1; ; n++ {
		var doc document
		limit.left, items.seen = p.limits.document, 0
		err := decoder.Decode(&doc)
		switch {
		case errors.Is(err, io.EOF) && unfinished:
			return errors.New("it is truncated: the closing metadata line is missing")
		case errors.Is(err, io.EOF):
			return nil
		case n > p.limits.lines:
			return p.tooManyLines()
		case err == nil:
			err = p.document(doc)
			unfinished = (unfinished || doc.SBLID != "") && doc.Type != "metadata"
		}
		if err != nil {
			return fmt.Errorf("JSON value %d: %w", n, err)
		}
	}
}

func (p *parser) addText(text string, e entry) (err error) {
	if e.Range, err = lenientRange(text); err != nil {
		return err
	}
	return p.add(e)
}

func (p *parser) document(doc document) error {
	switch isFeed := p.wants == nil; {
	case doc.Status != "" && doc.Status != "ok":
		return fmt.Errorf("the publisher reports the status %s", excerpt(doc.Status))
	case doc.Success != nil && !*doc.Success:
		return errors.New("the publisher reports a failure")
	case doc.Data != nil && doc.Data.Resource != "":
		return p.ripestat(doc.Data)
	case !isFeed && doc.CIDR != "" && doc.ASN != nil:
		if !p.wants(*doc.ASN) {
			return nil
		}
		return p.addText(doc.CIDR, entry{asn: *doc.ASN})
	case !isFeed:
		return errors.New("this is neither RIPEstat's format nor bgp.tools'")
	case doc.Type == "metadata":
		p.published = doc.Timestamp
		return p.count() // It takes as long to read as an entry.
	case doc.CIDR != "":
		return p.addText(doc.CIDR, entry{attributes: map[string]string{"rir": doc.RIR}})
	case doc.Result != nil:
		return p.cloudflare(map[string][]string{"cloudflare": slices.Concat(doc.Result.IPv4, doc.Result.IPv6), "jdcloud": doc.Result.JDCloud})
	case doc.Prefixes != nil || doc.IPv6Prefixes != nil:
		p.published, _ = strconv.ParseInt(doc.SyncToken, 10, 64) // Without a number, versions are not compared.
		return p.aws(slices.Concat(doc.Prefixes, doc.IPv6Prefixes))
	}
	return errors.New("this is not the format of AWS, Cloudflare or Spamhaus")
}

func (p *parser) aws(prefixes []awsPrefix) error {
	for _, a := range prefixes {
		attributes := map[string]string{"service": a.Service, "region": a.Region, "network_border_group": a.BorderGroup}
		if err := p.addText(a.IPv4+a.IPv6, entry{attributes: attributes}); err != nil {
			return err
		}
	}
	return nil
}

func (p *parser) cloudflare(networks map[string][]string) error {
	for network, prefixes := range networks {
		for _, prefix := range prefixes {
			if err := p.addText(prefix, entry{attributes: map[string]string{"network": network}}); err != nil {
				return err
			}
		}
	}
	return nil
}

// ripestat keeps what is still announced at the end of the window, which by default spans two weeks.
func (p *parser) ripestat(data *announced) error {
	asn, err := strconv.ParseUint(strings.TrimPrefix(strings.ToUpper(data.Resource), "AS"), 10, 32)
	if err != nil {
		return fmt.Errorf("%s is not an AS number", excerpt(data.Resource))
	}
	for _, a := range data.Prefixes {
		if len(a.Timelines) > 0 && !slices.ContainsFunc(a.Timelines, func(t timeline) bool { return t.End >= data.QueryEnd }) {
			continue
		}
		if err := p.addText(a.Prefix, entry{asn: uint32(asn)}); err != nil {
			return err
		}
	}
	return nil
}
