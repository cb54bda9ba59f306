package addrset

// OverlapsRange reports whether the set has an address of a range.
func (s Set) OverlapsRange(r Range) bool {
	i := s.search(r.From())
	return i < len(s.ranges) && !r.To().Less(s.ranges[i].From())
}

// AppendFormat is Format, into a buffer.
func AppendFormat(text []byte, r Range) []byte {
	if r.From() == r.To() {
		return r.From().AppendTo(text)
	}
	if prefix, ok := r.Prefix(); ok {
		return prefix.AppendTo(text)
	}
	return r.AppendTo(text)
}
