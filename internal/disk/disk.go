// Package disk writes files so that a crash leaves the old content or the new, and never a mixture.
package disk

import (
	"crypto/sha256"
	"encoding/hex"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"os"
	"path/filepath"

	"golang.org/x/sys/unix"
)

// Replace gives a file new content, readable only by its owner, and returns once that is on the disk.
func Replace(path string, write func(io.Writer) error) error {
	dir := filepath.Dir(path)
	if err := os.MkdirAll(dir, 0o700); err != nil {
		return err
	}
	// The name is fixed, so that crashes leave at most one behind. Writers of one path must take turns.
	f, err := os.OpenFile(path+".new", os.O_WRONLY|os.O_CREATE|os.O_TRUNC, 0o600)
	if err != nil {
		return err
	}
	if err = write(f); err == nil {
		err = f.Sync()
	}
	if err = errors.Join(err, f.Close()); err == nil {
		err = os.Rename(f.Name(), path)
	}
	if err != nil {
		return errors.Join(err, os.Remove(f.Name()))
	}
	return syncDir(dir)
}

func syncDir(dir string) error {
	d, err := os.Open(dir)
	if err != nil {
		return err
	}
	return errors.Join(d.Sync(), d.Close())
}

type versioned struct {
	Format int `json:"format"`
	// Sum is a checksum of Data as it is written. The first version wrote none.
	Sum  string          `json:"sum,omitempty"`
	Data json.RawMessage `json:"data"`
}

func checksum(data []byte) string {
	sum := sha256.Sum256(data)
	return hex.EncodeToString(sum[:8])
}

// Save stores a value as JSON, with the version of its format.
func Save[T any](path string, format int, v T) error {
	data, err := json.Marshal(v)
	if err != nil {
		return err
	}
	return SaveJSON(path, format, data)
}

// SaveJSON is Save for a value that is valid JSON already, with no space around it.
func SaveJSON(path string, format int, data []byte) error {
	return Replace(path, func(w io.Writer) error {
		_, err := fmt.Fprintf(w, `{"format":%d,"sum":%q,"data":%s}`+"\n", format, checksum(data), data)
		return err
	})
}

// ErrNewer marks a file that a later version of Sluice wrote.
var ErrNewer = errors.New("upgrade Sluice on this machine")

// Load reads what Save wrote. For a missing file its error is fs.ErrNotExist.
func Load[T any](path string, format int, into *T) error {
	data, err := os.ReadFile(path)
	if err != nil {
		return err
	}
	var v versioned
	if err = json.Unmarshal(data, &v); err == nil && v.Format > format {
		return fmt.Errorf("%s has format %d, and this version reads up to %d; %w", path, v.Format, format, ErrNewer)
	}
	if err == nil && string(v.Data) == "null" && v.Sum == "" {
		err = errors.New("it holds nothing")
	}
	if err == nil && v.Sum != "" && v.Sum != checksum(v.Data) {
		err = errors.New("it does not match its checksum")
	}
	if err == nil {
		err = json.Unmarshal(v.Data, into)
	}
	if err != nil {
		return fmt.Errorf("%s is damaged: %w", path, err)
	}
	return nil
}

// Remove deletes a file if there is one, and returns once that is on the disk.
func Remove(path string) error {
	switch err := os.Remove(path); {
	case errors.Is(err, fs.ErrNotExist):
		return nil
	case err != nil:
		return err
	}
	return syncDir(filepath.Dir(path))
}

// ErrLocked says that another process has the directory.
var ErrLocked = errors.New("another sluice process is using it")

// Lock creates a directory if need be, and claims it until the result is closed or the process ends.
func Lock(dir string) (io.Closer, error) {
	if err := os.MkdirAll(dir, 0o700); err != nil {
		return nil, err
	}
	d, err := os.Open(dir)
	if err != nil {
		return nil, err
	}
	if err = unix.Flock(int(d.Fd()), unix.LOCK_EX|unix.LOCK_NB); errors.Is(err, unix.EWOULDBLOCK) {
		err = ErrLocked
	}
	if err != nil {
		return nil, errors.Join(fmt.Errorf("%s: %w", dir, err), d.Close())
	}
	return d, nil
}
