package agent

import (
	"runtime/debug"
	"runtime/metrics"
)

// tidier gives memory back once a large change is over. An idle process allocates too little for Go to do that soon.
type tidier struct {
	// Both are bytes allocated since the process began: at the last look, and when memory was last given back.
	looked, tidied uint64
}

func (t *tidier) look() {
	const quiet, worthIt = 256 << 10, 16 << 20
	sample := []metrics.Sample{{Name: "/gc/heap/allocs:bytes"}}
	metrics.Read(sample)
	now := sample[0].Value.Uint64()
	if now-t.looked < quiet && now-t.tidied > worthIt {
		debug.FreeOSMemory()
		t.tidied = now
	}
	t.looked = now
}
