package cli

import (
	"context"
	"errors"
	"path/filepath"

	"github.com/spf13/cobra"

	"sluice/internal/server"
)

func (s *session) serve() *cobra.Command {
	var c server.Config
	var src sources
	var db string
	cmd := s.command("serve", "Run the server", "sluice serve --data /var/lib/sluice-server --advertise sluice.example.org", 0, 0,
		func(ctx context.Context, _ []string) (err error) {
			if db != "" {
				return errors.New("--db is not supported by this version of Sluice; leave it out to keep the database in the --data directory")
			}
			if c.Sources, err = src.config(); err != nil {
				return err
			}
			if c.Sources.FeedDir == "" {
				c.Sources.FeedDir = filepath.Join(c.Dir, "feeds")
			}
			if c.Sources.FeedDir, err = filepath.Abs(c.Sources.FeedDir); err != nil {
				return err
			}
			c.Sources.Confined, c.Sources.CacheDir, c.Log = true, filepath.Join(c.Dir, "downloads"), s.logger()
			return server.Run(ctx, c)
		})
	f := cmd.Flags()
	f.StringVar(&c.Dir, "data", defaultDataDir(), "the `directory` of the database and admin.json")
	f.StringVar(&c.Listen, "listen", ":7443", "the `address` to listen on")
	f.StringSliceVar(&c.Advertise, "advertise", nil, "a `name or address` by which agents reach the server (default those it listens on)")
	f.StringVar(&src.FeedDir, "feed-dir", "", "the one `directory` that feed groups may read files from (default DATA/feeds)")
	f.StringVar(&db, "db", "", "")
	f.Lookup("db").Hidden = true
	src.flags(cmd)
	return cmd
}
