package cli

import (
	"errors"
	"strconv"
	"strings"
	"time"

	"github.com/spf13/pflag"
)

const day = 24 * time.Hour

// duration is a flag that takes days too, as in 7d or 1d12h. It is never negative.
type duration time.Duration

func durationVar(flags *pflag.FlagSet, d *time.Duration, name string, value time.Duration, usage string) {
	*d = value
	flags.Var((*duration)(d), name, usage)
}

func (d *duration) Set(text string) error {
	const longest = 36500
	days, rest, hasDays := strings.Cut(strings.ToLower(strings.TrimSpace(text)), "d")
	if !hasDays {
		days, rest = "0", days
	} else if rest == "" {
		rest = "0"
	}
	n, err := strconv.ParseUint(days, 10, 16)
	part, partErr := time.ParseDuration(rest)
	if err != nil || partErr != nil || part < 0 || part > longest*day || n > longest {
		return errors.New("write a time like 90s, 30m, 12h or 7d")
	}
	*d = duration(time.Duration(n)*day + part)
	return nil
}

func (d *duration) String() string {
	switch t := time.Duration(*d); {
	case t == 0:
		return "0"
	case t%day == 0:
		return strconv.Itoa(int(t/day)) + "d"
	default:
		return t.String()
	}
}

func (*duration) Type() string { return "duration" }
