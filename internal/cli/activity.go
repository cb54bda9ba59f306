package cli

import (
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"net/http"
	"net/netip"
	"net/url"
	"strconv"
	"strings"
	"time"

	"github.com/spf13/cobra"

	"sluice/internal/api"
	"sluice/internal/packet"
)

const maxLogLines = 10_000

func (s *session) log() *cobra.Command {
	var device string
	var denied, follow bool
	var lines int
	cmd := s.command("log [DEVICE]", "Show the packets that the fleet has denied, or logged by a rule", "sluice log --device edge --denied --follow", 0, 1,
		func(ctx context.Context, args []string) error {
			device, err := namedOnce(device, args)
			if err != nil {
				return err
			}
			if lines < 0 || lines > maxLogLines {
				return usage("--lines must be from 0 to %d", maxLogLines)
			}
			client, err := s.client()
			if err != nil {
				return err
			}
			defer client.Close()
			route := "/v1/log?" + url.Values{"device": {device}, "denied": {strconv.FormatBool(denied)}}.Encode()
			log, err := api.Get[api.Log](ctx, client, route+"&limit="+strconv.Itoa(lines))
			switch {
			case err != nil:
				return unanswered(err)
			case follow:
				return s.followLog(ctx, client, route, log)
			}
			return report(s, log, func() {
				if s.printLog(log.Packets, new(logColumns)); len(log.Packets) == 0 {
					s.notef("No such packet has been logged lately.")
				}
			})
		})
	f := cmd.Flags()
	f.StringVar(&device, "device", "", "only this `device`, or those with this label=value")
	f.BoolVar(&denied, "denied", false, "only the packets that were denied, or that an adopted device would deny")
	f.BoolVarP(&follow, "follow", "f", false, "go on until interrupted; with --json, print one packet on each line")
	f.IntVarP(&lines, "lines", "n", 100, "start with the last so many")
	return cmd
}

// namedOnce returns the device that is given as a flag or as the only argument.
func namedOnce(flag string, args []string) (string, error) {
	switch {
	case len(args) == 0:
		return flag, nil
	case flag != "":
		return "", usage("name the device once, with --device or without")
	}
	return args[0], nil
}

// followLog outlasts a restart of the server, but not a refusal.
func (s *session) followLog(ctx context.Context, client *api.Client, route string, log api.Log) error {
	s.reported = true
	for lost, widths := false, new(logColumns); ; {
		if !s.json {
			s.printLog(log.Packets, widths)
		} else {
			for _, p := range log.Packets {
				_ = json.NewEncoder(s.stdout).Encode(p) // A closed pipe ends the process by itself.
			}
		}
		next, err := api.Get[api.Log](ctx, client, fmt.Sprintf("%s&wait=true&limit=%d&cursor=%d", route, maxLogLines, log.Cursor))
		if refusal, ok := errors.AsType[*api.Error](err); ok && refusal.Status < http.StatusInternalServerError {
			return err
		}
		if err != nil {
			select {
			case <-ctx.Done():
				return nil
			case <-time.After(time.Second):
			}
			if next.Cursor = log.Cursor; !lost {
				s.notef("sluice: %v; trying again", err)
			}
		}
		log, lost = next, err != nil
	}
}

var causeWords = map[api.Cause]string{
	api.ByRule: "a rule of an earlier revision", api.ByDefault: "no rule matches", api.ByNoZone: "an end is in no zone", api.ByLimit: "over the limit",
	api.ByHold: "held by a rollout", api.ByBlock: "blocked", api.ByCut: "its connection was cut", api.ByInvalid: "it fits no connection",
}

// logColumns has the widths of a line's columns. They only grow, so that a log that is followed stays aligned.
type logColumns [8]int

func (s *session) printLog(entries []api.LogEntry, widths *logColumns) {
	var rows [][len(widths)]string
	for _, e := range entries {
		why := cmp.Or(causeWords[e.Cause], string(e.Cause))
		if e.Origin != nil && e.Cause == api.ByRule {
			why = e.Origin.Short()
		} else if e.Origin != nil {
			why += " of " + e.Origin.Short()
		}
		if e.Comment != "" {
			why += " (" + e.Comment + ")"
		}
		if e.Lost > 0 {
			why += fmt.Sprintf("; %s lost before this", plural(e.Lost, "packet"))
		}
		verdict := string(e.Verdict)
		if e.WouldDrop {
			verdict = "would-drop"
		}
		service := packet.Header{Proto: e.Protocol, Src: e.Source, Dst: e.Dest, DstPort: e.DestPort}.Service()
		rows = append(rows, [...]string{
			e.Time.UTC().Format("2006-01-02T15:04:05.000Z"), e.Device, verdict,
			endWords(e.SourceZones, e.Source, e.In), "->", endWords(e.DestZones, e.Dest, e.Out), service.String(), why,
		})
		for i, cell := range rows[len(rows)-1] {
			widths[i] = max(widths[i], len(cell))
		}
	}
	for i, row := range rows {
		text, t := "", bad
		for column, cell := range row {
			text += fmt.Sprintf("%-*s  ", widths[column], oneLine(cell))
		}
		if entries[i].WouldDrop {
			t = notable
		} else if entries[i].Verdict == packet.Accept {
			t = plain
		}
		s.paint(t, "%s", strings.TrimSpace(text))
	}
}

func endWords(zones []string, addr netip.Addr, iface string) string {
	words := cmp.Or(strings.Join(zones, ","), "?") + ":" + addr.String()
	if iface != "" {
		words += " (" + iface + ")"
	}
	return words
}

func (s *session) counters() *cobra.Command {
	var device string
	var unused bool
	cmd := s.command("counters [DEVICE]", "Count each rule's hits, in the fleet or on one device", "sluice counters edge\n  sluice counters --unused", 0, 1,
		func(ctx context.Context, args []string) error {
			device, err := namedOnce(device, args)
			if err != nil {
				return err
			}
			counters, err := get[api.FleetCounters](ctx, s, "/v1/counters?device="+url.QueryEscape(device))
			if err != nil {
				return err
			}
			if unused {
				counters.Rules = counters.NeverMatched
			}
			return report(s, counters, func() { s.printCounters(counters) })
		})
	cmd.Flags().StringVar(&device, "device", "", "only this `device`, or those with this label=value")
	cmd.Flags().BoolVar(&unused, "unused", false, "list only the rules that have never matched")
	return cmd
}

func (s *session) printCounters(c api.FleetCounters) {
	rows := [][]string{{"RULE", "SECTION", "PACKETS", "BYTES", "LAST HIT", "COUNTED SINCE", "DEVICES", "COMMENT"}}
	for _, r := range c.Rules {
		rows = append(rows, []string{
			r.Short(), r.Section, strconv.FormatUint(r.Packets, 10), strconv.FormatUint(r.Bytes, 10), relative(r.Last), relative(r.Since), strconv.Itoa(r.Devices), r.Comment,
		})
	}
	var never []string
	for _, r := range c.NeverMatched {
		never = append(never, r.Short())
	}
	if s.table(rows); never != nil {
		s.printf("\nNever matched: %s.", names(never))
	}
	if len(c.Silent) > 0 {
		s.printf("Left out, having reported no counters: %s.", names(c.Silent))
	}
}
