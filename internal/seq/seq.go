// Package seq compares ordered lists.
package seq

import "sort"

// Common reports which items of a and of b belong to a longest run that both have in the same order.
// An item that a list repeats is matched at most once.
func Common[K comparable](a, b []K) (inA, inB []bool) {
	position := make(map[K]int, len(a))
	for i := len(a) - 1; i >= 0; i-- {
		position[a[i]] = i
	}

	// A longest increasing subsequence of b's positions in a. ends[n] is the item of b that closes
	// the best run of n+1 items so far.
	var ends []int
	previous := make([]int, len(b))
	at := make([]int, len(b))
	for j, key := range b {
		i, ok := position[key]
		if !ok {
			continue
		}
		delete(position, key)
		at[j] = i
		n := sort.Search(len(ends), func(n int) bool { return at[ends[n]] >= i })
		previous[j] = -1
		if n > 0 {
			previous[j] = ends[n-1]
		}
		if n == len(ends) {
			ends = append(ends, j)
		}
		ends[n] = j
	}

	inA, inB = make([]bool, len(a)), make([]bool, len(b))
	if len(ends) > 0 {
		for j := ends[len(ends)-1]; j >= 0; j = previous[j] {
			inA[at[j]], inB[j] = true, true
		}
	}
	return inA, inB
}
