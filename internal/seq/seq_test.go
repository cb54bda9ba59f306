package seq

import "testing"

func TestCommon(t *testing.T) {
	kept := func(text string, in []bool) (out string) {
		for i := range text {
			if in[i] {
				out += text[i : i+1]
			}
		}
		return out
	}
	for _, c := range [][3]string{
		{"", "abc", ""}, {"abc", "abc", "abc"}, {"abcde", "axcye", "ace"},
		{"abcde", "bcdea", "bcde"}, {"abcde", "eabcd", "abcd"}, {"aab", "aba", "ab"},
	} {
		inA, inB := Common([]byte(c[0]), []byte(c[1]))
		if a, b := kept(c[0], inA), kept(c[1], inB); a != c[2] || b != c[2] {
			t.Errorf("Common(%q, %q) keeps %q and %q, want %q", c[0], c[1], a, b, c[2])
		}
	}
}
