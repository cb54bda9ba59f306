package server

import (
	"encoding/json"
	"fmt"

	"github.com/danielgtaylor/huma/v2"
)

// Decoding takes far more memory for "{}," than its three bytes, so a body's values are limited as well as its size.
const (
	maxOperatorValues = 100_000
	// maxAgentValues has room for the counters of 100,000 rules.
	maxAgentValues = 1_000_000
)

// countValues returns about how many values a JSON text has inside it, and never too few.
func countValues(data []byte) (n int) {
	for i, quoted := 0, false; i < len(data); i++ {
		switch c := data[i]; {
		case c == '"':
			quoted = !quoted
		case quoted && c == '\\':
			i++
		case !quoted && (c == ',' || c == '{' || c == '['):
			n++
		}
	}
	return n
}

func decode(data []byte, into any, limit int) error {
	if len(data) > limit && countValues(data) > limit {
		return fmt.Errorf("it has more than %d values; send fewer", limit)
	}
	return json.Unmarshal(data, into)
}

var operatorFormat = huma.Format{
	Marshal:   huma.DefaultJSONFormat.Marshal,
	Unmarshal: func(data []byte, into any) error { return decode(data, into, maxOperatorValues) },
}

// briefly puts the first thing that is wrong with a request where clients look, and does not send the request back.
func briefly(_ huma.Context, _ string, answer any) (any, error) {
	if e, ok := answer.(*huma.ErrorModel); ok && len(e.Errors) > 0 {
		e.Errors = e.Errors[:min(len(e.Errors), 10)]
		for _, detail := range e.Errors {
			detail.Value, detail.Location, detail.Message = nil, clip(detail.Location, 256), clip(detail.Message, 256)
		}
		e.Detail = fmt.Sprintf("the request is refused at %s: %s", e.Errors[0].Location, e.Errors[0].Message)
	}
	return answer, nil
}
