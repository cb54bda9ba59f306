package nft

import (
	"encoding/binary"
	"fmt"
	"net"
	"net/netip"
	"time"

	"github.com/google/nftables/expr"
	"golang.org/x/sys/unix"

	"sluice/internal/addrset"
	"sluice/internal/packet"
)

// stmt is one statement of a rule, both as nft writes it and as the kernel takes it.
// Building the two together keeps what "render" prints equal to what is applied.
type stmt struct {
	text  string
	exprs []expr.Any
	// counts names what a counter is for. It is no part of the rule's key.
	counts string
}

const reg = unix.NFT_REG_1

func newStmt(text string, exprs ...expr.Any) stmt { return stmt{text: text, exprs: exprs} }

func meta(key expr.MetaKey) expr.Any { return &expr.Meta{Key: key, Register: reg} }

func load(from expr.PayloadBase, offset, size uint32) expr.Any {
	return &expr.Payload{DestRegister: reg, Base: from, Offset: offset, Len: size}
}

func compare(op expr.CmpOp, data ...byte) expr.Any {
	return &expr.Cmp{Op: op, Register: reg, Data: data}
}

func between(op expr.CmpOp, first, last []byte) expr.Any {
	if string(first) == string(last) {
		return compare(op, first...)
	}
	return &expr.Range{Op: op, Register: reg, FromData: first, ToData: last}
}

// maskAndSet computes (value & mask) ^ bits.
func maskAndSet(mask, bits []byte) expr.Any {
	return &expr.Bitwise{SourceRegister: reg, DestRegister: reg, Len: uint32(len(mask)), Mask: mask, Xor: bits}
}

func masked(mask []byte) expr.Any { return maskAndSet(mask, make([]byte, len(mask))) }

func native(n uint32) []byte { return binary.NativeEndian.AppendUint32(nil, n) }
func be16(n uint16) []byte   { return binary.BigEndian.AppendUint16(nil, n) }

// field is a part of a packet that can be compared or looked up.
type field struct {
	name string
	load expr.Any
}

// end is the source or the destination of a flow.
type end int

const (
	source end = iota
	dest
	// asked is the destination as the client gave it, before any translation.
	asked
)

// original loads a part of a connection's first packet as it arrived.
func original(key expr.CtKey) expr.Any { return &expr.Ct{Register: reg, Key: key} }

// needs returns a condition that must hold before the end's fields can be read. For a packet's own, nft adds it by itself.
func (e end) needs(s stmt) stmt {
	if e == asked {
		return s
	}
	return implied(s)
}

func (e end) address(f packet.Family) field {
	if e == asked && f == packet.IPv4 {
		return field{"ct original ip daddr", original(unix.NFT_CT_DST_IP)}
	} else if e == asked {
		return field{"ct original ip6 daddr", original(unix.NFT_CT_DST_IP6)}
	}
	name := [...]string{"saddr", "daddr"}[e]
	if f == packet.IPv4 {
		return field{"ip " + name, load(expr.PayloadBaseNetworkHeader, 12+4*uint32(e), 4)}
	}
	return field{"ip6 " + name, load(expr.PayloadBaseNetworkHeader, 8+16*uint32(e), 16)}
}

func (e end) port(p packet.Proto) field {
	if e == asked {
		return field{"ct original proto-dst", original(unix.NFT_CT_PROTO_DST)}
	}
	return field{p.String() + [...]string{" sport", " dport"}[e], load(expr.PayloadBaseTransportHeader, 2*uint32(e), 2)}
}

func (e end) iface() field {
	return [...]field{{"iifname", meta(expr.MetaKeyIIFNAME)}, {"oifname", meta(expr.MetaKeyOIFNAME)}}[e]
}

func (e end) loopback() stmt {
	const loopbackIndex = 1
	return newStmt([...]string{"iif", "oif"}[e]+` "lo"`, meta([...]expr.MetaKey{expr.MetaKeyIIF, expr.MetaKeyOIF}[e]), compare(expr.CmpOpEq, native(loopbackIndex)...))
}

func (e end) on(p packet.Pattern) stmt { return e.named(p, false) }

// named matches the end's interface against a pattern, which must not be the lone star if it is negated.
func (e end) named(p packet.Pattern, negated bool) stmt {
	word, op := operator(negated)
	prefix, wild := p.Prefix()
	name := []byte(prefix)
	switch {
	case p == packet.AnyInterface:
		return newStmt([...]string{"iif", "oif"}[e]+" != 0", meta([...]expr.MetaKey{expr.MetaKeyIIF, expr.MetaKeyOIF}[e]), compare(expr.CmpOpNeq, native(0)...))
	case !wild:
		name = append(name, make([]byte, unix.IFNAMSIZ-len(name))...)
	}
	return newStmt(fmt.Sprintf("%s %s%q", e.iface().name, word, p), e.iface().load, compare(op, name...))
}

func operator(negated bool) (string, expr.CmpOp) {
	if negated {
		return "!= ", expr.CmpOpNeq
	}
	return "", expr.CmpOpEq
}

func (f field) in(setName string, negated bool) stmt {
	op, _ := operator(negated)
	return newStmt(f.name+" "+op+"@"+setName, f.load, &expr.Lookup{SourceRegister: reg, SetName: setName, Invert: negated})
}

func (f field) dispatch(mapName string) stmt {
	return newStmt(f.name+" vmap @"+mapName, f.load, &expr.Lookup{SourceRegister: reg, SetName: mapName, IsDestRegSet: true})
}

func (f field) within(r addrset.Range, negated bool) stmt {
	word, op := operator(negated)
	text := f.name + " " + word + addrset.Format(r)
	if prefix, ok := r.Prefix(); ok && !prefix.IsSingleIP() {
		return newStmt(text, f.load, masked(net.CIDRMask(prefix.Bits(), prefix.Addr().BitLen())), compare(op, prefix.Addr().AsSlice()...))
	}
	return newStmt(text, f.load, between(op, r.From().AsSlice(), r.To().AsSlice()))
}

func (f field) ports(r packet.Range) stmt {
	return newStmt(f.name+" "+r.String(), f.load, between(expr.CmpOpEq, be16(r.First), be16(r.Last)))
}

func (f field) octets(r packet.Range) stmt {
	return newStmt(f.name+" "+r.String(), f.load, between(expr.CmpOpEq, []byte{byte(r.First)}, []byte{byte(r.Last)}))
}

func nfproto(f packet.Family) byte {
	if f == packet.IPv4 {
		return unix.NFPROTO_IPV4
	}
	return unix.NFPROTO_IPV6
}

func isFamily(f packet.Family) stmt {
	return newStmt(fmt.Sprintf("meta nfproto ipv%d", f), meta(expr.MetaKeyNFPROTO), compare(expr.CmpOpEq, nfproto(f)))
}

// implied is a statement that nft adds by itself for the one after it, and so does not write.
func implied(s stmt) stmt { return stmt{exprs: s.exprs} }

var l4proto = field{"meta l4proto", meta(expr.MetaKeyL4PROTO)}

func isProto(p packet.Proto) stmt { return l4proto.octets(packet.One(uint16(p))) }

func icmpType(p packet.Proto) field {
	return field{p.String() + " type", load(expr.PayloadBaseTransportHeader, 0, 1)}
}

func ctState(names string, bits uint32) stmt {
	return newStmt("ct state "+names, &expr.Ct{Register: reg, Key: expr.CtKeySTATE}, masked(native(bits)), compare(expr.CmpOpNeq, native(0)...))
}

func synFlag(text string, op expr.CmpOp) stmt {
	const flagsOffset, syn = 13, 0x02
	return newStmt(text, append(isProto(packet.TCP).exprs, load(expr.PayloadBaseTransportHeader, flagsOffset, 1), masked([]byte{syn}), compare(op, 0))...)
}

const statusDNAT = 1 << 5

var (
	isKnown     = ctState("established,related", expr.CtStateBitESTABLISHED|expr.CtStateBitRELATED)
	isInvalid   = ctState("invalid", expr.CtStateBitINVALID)
	isUntracked = ctState("invalid,untracked", expr.CtStateBitINVALID|expr.CtStateBitUNTRACKED)
	isCut       = newStmt(fmt.Sprintf("ct mark & %#x == %#x", CutMark, CutMark),
		&expr.Ct{Register: reg, Key: expr.CtKeyMARK}, masked(native(CutMark)), compare(expr.CmpOpEq, native(CutMark)...))
	untranslated = newStmt("ct status ! dnat", &expr.Ct{Register: reg, Key: expr.CtKeySTATUS}, masked(native(statusDNAT)), compare(expr.CmpOpEq, native(0)...))
	hasSYN       = synFlag("tcp flags syn", expr.CmpOpNeq)
	lacksSYN     = synFlag("tcp flags & syn == 0x0", expr.CmpOpEq)
	sentByOwn    = newStmt("iif 0", meta(expr.MetaKeyIIF), compare(expr.CmpOpEq, native(0)...))
	count        = newStmt("counter", &expr.Counter{})
	resetTCP     = newStmt("reject with tcp reset", &expr.Reject{Type: unix.NFT_REJECT_TCP_RST})
	unreachable  = newStmt("reject", &expr.Reject{Type: unix.NFT_REJECT_ICMPX_UNREACH, Code: unix.NFT_REJECT_ICMPX_PORT_UNREACH})
)

func countAs(name string) stmt { return stmt{text: count.text, exprs: count.exprs, counts: name} }

func addressedToOwn(own bool) stmt {
	word, op := operator(!own)
	return newStmt("fib daddr type "+word+"local", &expr.Fib{Register: reg, FlagDADDR: true, ResultADDRTYPE: true}, compare(op, native(unix.RTN_LOCAL)...))
}

// verdict ends a rule or is a map's value. The zero value is no verdict.
type verdict struct {
	word  string
	chain string
}

var (
	accept = verdict{word: "accept"}
	drop   = verdict{word: "drop"}
	back   = verdict{word: "return"}

	verdictCodes = map[string]expr.VerdictKind{
		"accept": expr.VerdictAccept, "drop": expr.VerdictDrop, "return": expr.VerdictReturn,
		"goto": expr.VerdictGoto, "jump": expr.VerdictJump,
	}
)

func goTo(chain string) verdict { return verdict{"goto", chain} }

// call returns the verdict as one that comes back to the next rule if it decides nothing.
func (v verdict) call() verdict {
	if v.chain != "" {
		v.word = "jump"
	}
	return v
}

func (v verdict) String() string {
	if v.chain == "" {
		return v.word
	}
	return v.word + " " + v.chain
}

func (v verdict) stmt() stmt {
	return newStmt(v.String(), &expr.Verdict{Kind: verdictCodes[v.word], Chain: v.chain})
}

func underLimit(l packet.Limit) stmt {
	return newStmt(fmt.Sprintf("limit rate %d/%s burst %d packets", l.Count, packet.Periods[l.Period], l.Burst),
		&expr.Limit{Type: expr.LimitTypePkts, Rate: uint64(l.Count), Unit: expr.LimitTime(l.Period / time.Second), Burst: l.Burst})
}

// sourceUnderLimit keeps one bucket for each source. It does not match if the set is full, so that fails closed.
func sourceUnderLimit(f packet.Family, setName string, l packet.Limit) stmt {
	// A bucket may be forgotten once it would have refilled.
	seconds := int64(l.Period/time.Second)*int64(l.Burst)/int64(l.Count) + 1
	seconds = min(seconds, 30*24*60*60)
	key, limit := source.address(f), underLimit(l)
	return newStmt(fmt.Sprintf("update @%s { %s timeout %ds %s }", setName, key.name, seconds, limit.text), key.load,
		&expr.Dynset{SrcRegKey: reg, SetName: setName, Operation: unix.NFT_DYNSET_OP_UPDATE, Timeout: time.Duration(seconds) * time.Second, Exprs: limit.exprs})
}

func logAs(prefix string) stmt {
	return newStmt(`log prefix "`+prefix+`"`, &expr.Log{Key: 1 << unix.NFTA_LOG_PREFIX, Data: []byte(prefix)})
}

// clampMSS lowers the segment size of a SYN to a number, or to what the route allows if that is zero.
func clampMSS(size uint16) stmt {
	const maxsegOption = 2
	write := &expr.Exthdr{SourceRegister: reg, Type: maxsegOption, Offset: 2, Len: 2, Op: expr.ExthdrOpTcpopt}
	if size == 0 {
		return newStmt("tcp option maxseg size set rt mtu", &expr.Rt{Register: reg, Key: expr.RtTCPMSS},
			&expr.Byteorder{SourceRegister: reg, DestRegister: reg, Op: expr.ByteorderHton, Len: 2, Size: 2}, write)
	}
	return newStmt(fmt.Sprintf("tcp option maxseg size set %d", size), &expr.Immediate{Register: reg, Data: be16(size)}, write)
}

func translate(a packet.Action) stmt {
	switch a.Verb {
	case packet.Masquerade:
		return newStmt("masquerade", &expr.Masq{})
	case packet.Redirect:
		return newStmt(fmt.Sprintf("redirect to :%d", a.Port), &expr.Immediate{Register: reg, Data: be16(a.Port)}, &expr.Redir{RegisterProtoMin: reg})
	default:
	}
	family := packet.FamilyOf(a.To.Addr())
	nat, replaced := &expr.NAT{Type: expr.NATTypeDestNAT, Family: uint32(nfproto(family)), RegAddrMin: reg}, dest.address(family)
	if a.Verb == packet.SNAT {
		nat.Type, replaced = expr.NATTypeSourceNAT, source.address(family)
	}
	to, exprs := a.To.Addr().String(), []expr.Any{&expr.Immediate{Register: reg, Data: a.To.Addr().AsSlice()}}
	switch {
	case !a.To.IsSingleIP():
		hostMask := net.CIDRMask(a.To.Bits(), a.To.Addr().BitLen())
		for i := range hostMask {
			hostMask[i] = ^hostMask[i]
		}
		mask, _ := netip.AddrFromSlice(hostMask)
		to, exprs = fmt.Sprintf("%s & %s | %s", replaced.name, mask.StringExpanded(), to), []expr.Any{replaced.load, maskAndSet(hostMask, a.To.Addr().AsSlice())}
	case a.Port != 0:
		nat.RegProtoMin, nat.Specified = unix.NFT_REG_2, true
		to, exprs = netip.AddrPortFrom(a.To.Addr(), a.Port).String(), append(exprs, &expr.Immediate{Register: unix.NFT_REG_2, Data: be16(a.Port)})
	}
	return newStmt(fmt.Sprintf("%s %s to %s", a.Verb, map[packet.Family]string{packet.IPv4: "ip", packet.IPv6: "ip6"}[family], to), append(exprs, nat)...)
}
