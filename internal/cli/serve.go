package cli

import (
	"cmp"
	"context"
	"fmt"
	"io"
	"net"
	"net/http"
	"os"
	"path/filepath"
	"runtime"
	"runtime/debug"
	"runtime/metrics"
	"time"

	"github.com/coreos/go-systemd/v22/daemon"
	"github.com/spf13/cobra"
	"golang.org/x/term"

	"sluice/internal/api"
	"sluice/internal/disk"
	"sluice/internal/server"
	"sluice/internal/store"
)

func (s *session) serve() *cobra.Command {
	var c server.Config
	var src sources
	cmd := s.command("serve", "Run the server",
		"sluice serve --data /var/lib/sluice-server --advertise sluice.example.org\n  sluice serve --db postgres://sluice@db.example.org/sluice", 0, 0,
		func(ctx context.Context, _ []string) (err error) {
			if (c.Certificate == "") != (c.Key == "") {
				return usage("--tls-cert and --tls-key go together")
			}
			if _, _, err := net.SplitHostPort(c.Listen); err != nil {
				return usage("--listen %s is not an address and a port; write it like :7443 or 192.0.2.1:7443", c.Listen)
			}
			if c.Sources, err = src.config(); err != nil {
				return err
			}
			if c.Sources.FeedDir, err = filepath.Abs(cmp.Or(c.Sources.FeedDir, filepath.Join(c.Dir, "feeds"))); err != nil {
				return err
			}
			c.Sources.Confined, c.Sources.CacheDir, c.Log = true, filepath.Join(c.Dir, "downloads"), s.logger()
			c.DB = cmp.Or(c.DB, os.Getenv("SLUICE_DB"))
			c.Ready = func() { _, _ = daemon.SdNotify(false, daemon.SdNotifyReady) } // Only systemd listens.
			ctx, stop := context.WithCancel(ctx)
			defer stop()
			go paceCollector(ctx)
			return server.Run(ctx, c)
		})
	f := cmd.Flags()
	f.StringVar(&c.Dir, "data", defaultDataDir(), "the `directory` of the database and admin.json")
	f.StringVar(&c.Listen, "listen", ":7443", "the `address` to listen on")
	f.StringSliceVar(&c.Advertise, "advertise", nil, "a `name or address` by which agents reach the server (default those it listens on)")
	f.StringVar(&src.FeedDir, "feed-dir", "", "the one `directory` that feed groups may read files from (default DATA/feeds)")
	f.StringVar(&c.DB, "db", "", "the postgres:// `URL` of a database that replicas share (default $SLUICE_DB, or else a file in DATA)")
	f.StringVar(&c.Peer, "replica-address", "", "the `host:port` by which other replicas reach this one (default those it listens on)")
	f.StringVar(&c.Restore, "restore", "", "fill the empty database from this backup `file` first")
	f.StringVar(&c.Certificate, "tls-cert", "", "a `file` with your own certificate chain, for clients other than sluice")
	f.StringVar(&c.Key, "tls-key", "", "the `file` with that certificate's key")
	src.flags(cmd)
	return cmd
}

// paceCollector leaves less room for garbage the more agents there are. Their connections last, and
// by default the runtime would set as much memory aside again as they take. The same goes for
// a large policy and its plans.
func paceCollector(ctx context.Context) {
	const roomy, least = 8000, 15             // Goroutines, of which an agent has four; and per cent.
	const garbage, leastBySize = 80 << 20, 40 // Bytes, and per cent.
	live := []metrics.Sample{{Name: "/gc/heap/live:bytes"}}
	for last := 100; os.Getenv("GOGC") == "" && ctx.Err() == nil; time.Sleep(time.Second / 4) {
		metrics.Read(live)
		bySize := max(leastBySize, int(100*garbage/max(live[0].Value.Uint64(), garbage)))
		if percent := max(least, min(bySize, 100*roomy/runtime.NumGoroutine())/10*10); percent != last {
			last = percent
			debug.SetGCPercent(percent)
		}
	}
}

func (s *session) backup() *cobra.Command {
	return s.command("backup FILE", `Save all that a server needs to take this one's place; "-" is standard output`, "sluice backup sluice.backup", 1, 1,
		func(ctx context.Context, args []string) error {
			path := args[0]
			if out, ok := s.stdout.(*os.File); path == "-" && (s.json || ok && term.IsTerminal(int(out.Fd()))) {
				return usage("a backup goes to standard output only through a pipe, and without --json; name a file")
			}
			if err := checkOutput(path); err != nil && path != "-" {
				return fmt.Errorf(`%w, or "-" for standard output`, err)
			}
			client, err := s.client()
			if err != nil {
				return err
			}
			defer client.Close()
			done := s.working("Making the backup")
			backup, err := api.Open(ctx, client, http.MethodPost, api.BackupRoute, api.Nothing{})
			done()
			if err != nil {
				return unanswered(err)
			}
			defer func() { _ = backup.Close() }()
			copyWhole := func(w io.Writer) error { return store.Unpack(io.Discard, io.TeeReader(backup, w)) }
			if path == "-" {
				return copyWhole(s.stdout)
			}
			// An earlier backup is replaced only by one that could be read to its end.
			if err := disk.Replace(path, copyWhole); err != nil {
				return fmt.Errorf("the backup was not saved as %s: %w", path, err)
			}
			return report(s, struct {
				File string `json:"file"`
			}{path}, func() { s.printf("Wrote %s. It holds the key of the server's authority: keep it secret.", path) })
		})
}
