package resolve

import (
	"context"
	"net/url"
	"os"
	"path/filepath"
	"regexp"
	"time"

	"sluice/internal/disk"
	"sluice/internal/live"
)

var downloadName = regexp.MustCompile(`^[0-9a-f]{32}\b`)

// sweep deletes the downloads that no group reads. One stays while its publisher may not be asked
// again, or taking a group out and putting it back would be a way round that limit.
func (r *Resolver) sweep(ctx context.Context, groups map[string]live.Group) {
	used := map[string]bool{}
	for _, g := range groups {
		for _, member := range g.Spec.Members {
			if u, err := url.Parse(r.location(g.Spec.Type, member)); err == nil && (g.Spec.Type == live.ASN || g.Spec.Type == live.Feed) {
				used[r.downloads.path(u)] = true
			}
		}
	}
	entries, _ := os.ReadDir(r.CacheDir) // It is only a cache, and may not be there.
	for _, entry := range entries {
		if name := downloadName.FindString(entry.Name()); name != "" && !used[filepath.Join(r.CacheDir, name)] {
			r.downloads.forget(ctx, filepath.Join(r.CacheDir, name))
		}
	}
}

func (d *downloader) forget(ctx context.Context, path string) {
	// A download under way is for a group that is about to be added.
	ctx, cancel := context.WithTimeout(ctx, time.Millisecond)
	defer cancel()
	release, err := d.turn(ctx, path, 1)
	if err != nil {
		return
	}
	defer release()
	var r record
	_ = disk.Load(path+".json", recordFormat, &r) // Without a record, there is no limit to keep to.
	if wait := time.Until(r.NotBefore); wait <= 0 || wait > maxWait {
		for _, suffix := range []string{"", ".new", ".json.new", ".json"} {
			_ = os.Remove(path + suffix) // The next sweep tries again.
		}
	}
}
