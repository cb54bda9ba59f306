package lab

import (
	"context"
	"errors"
	"fmt"
	"net/url"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"syscall"
	"time"

	"github.com/jackc/pgx/v5"
)

// Postgres is a private PostgreSQL server. It listens on a socket in its directory, which every node can
// reach, and on TCP only if it has a Node.
type Postgres struct {
	Dir  string
	Node *Node
	cmd  *exec.Cmd
	done chan struct{}
}

// NewPostgres makes a cluster in an empty directory, whose path must be short enough for a socket.
func NewPostgres(ctx context.Context, dir string) (*Postgres, error) {
	p := &Postgres{Dir: dir}
	cmd := p.command(ctx, "initdb", "--username", "sluice", "--auth", "trust", "--no-sync", "--no-locale", "--encoding", "UTF8")
	if out, err := cmd.CombinedOutput(); err != nil {
		return nil, fmt.Errorf("initdb: %w; \"make tools\" fetches it\n%s", err, out)
	}
	return p, os.WriteFile(filepath.Join(dir, "data", "pg_hba.conf"), []byte("local all all trust\nhost all all all trust\n"), 0o600)
}

// command runs as a user other than root, which PostgreSQL insists on, with the files' owner unchanged.
func (p *Postgres) command(ctx context.Context, program string, args ...string) *exec.Cmd {
	cmd := exec.CommandContext(ctx, program, append([]string{"-D", filepath.Join(p.Dir, "data")}, args...)...)
	cmd.Dir = p.Dir
	cmd.SysProcAttr = &syscall.SysProcAttr{
		Cloneflags:  syscall.CLONE_NEWUSER,
		UidMappings: []syscall.SysProcIDMap{{ContainerID: 1, HostID: os.Geteuid(), Size: 1}},
		GidMappings: []syscall.SysProcIDMap{{ContainerID: 1, HostID: os.Getegid(), Size: 1}},
	}
	return cmd
}

// Start starts the server, and waits until it takes connections.
func (p *Postgres) Start(ctx context.Context) error {
	listen, start := "", func(f func() error) error { return f() }
	if p.Node != nil {
		listen, start = "*", p.Node.Do
	}
	log, err := os.Create(filepath.Join(p.Dir, "log"))
	if err != nil {
		return err
	}
	defer func() { _ = log.Close() }()
	// A crash of its processes loses nothing without fsync: only one of the machine would.
	cmd := p.command(context.WithoutCancel(ctx), "postgres", "-k", p.Dir, "-h", listen, "-F", "-c", "shared_buffers=16MB", "-c", "dynamic_shared_memory_type=mmap")
	cmd.Stdout, cmd.Stderr, cmd.SysProcAttr.Pdeathsig = log, log, syscall.SIGQUIT
	if err := Lastingly(func() error { return start(cmd.Start) }); err != nil {
		return err
	}
	done := make(chan struct{}, 1)
	p.cmd, p.done = cmd, done
	go func() {
		_ = cmd.Wait() // Its log says more.
		done <- struct{}{}
	}()

	ctx, cancel := context.WithTimeout(ctx, time.Minute)
	defer cancel()
	if Until(ctx, func() bool { err = p.Exec(ctx, "SELECT 1"); return err == nil || len(done) > 0 }) != nil || err != nil {
		text, _ := os.ReadFile(log.Name()) // It only adds to the error.
		return fmt.Errorf("starting PostgreSQL: %w\n%s", errors.Join(err, ctx.Err()), text)
	}
	return nil
}

// Kill ends every process of the server with no checkpoint, so that the next start has to recover.
func (p *Postgres) Kill() {
	if p.cmd != nil {
		_ = p.cmd.Process.Signal(syscall.SIGQUIT) // It may have ended already.
		<-p.done
		p.cmd = nil
	}
}

// URL names a database, by the socket. The database "postgres" is always there.
func (p *Postgres) URL(database string) string {
	return "postgres://sluice@/" + database + "?host=" + strings.ReplaceAll(url.QueryEscape(p.Dir), "+", "%20")
}

// Exec runs a statement in the database "postgres".
func (p *Postgres) Exec(ctx context.Context, statement string) error {
	conn, err := pgx.Connect(ctx, p.URL("postgres"))
	if err != nil {
		return err
	}
	_, err = conn.Exec(ctx, statement)
	return errors.Join(err, conn.Close(ctx))
}
