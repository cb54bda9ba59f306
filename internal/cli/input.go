package cli

import (
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"net"
	"net/http"
	"os"
	"path/filepath"
	"slices"
	"strings"

	"sluice/internal/analyze"
	"sluice/internal/api"
	"sluice/internal/policy"
)

// maxPolicyBytes leaves room for the JSON around a policy in a request to the server.
const maxPolicyBytes = 48 << 20

// readPolicy reads a file, the YAML and JSON files of a directory in name order, or "-" for standard input.
func (s *session) readPolicy(path string) (files []policy.File, err error) {
	paths := []string{path}
	if entries, err := os.ReadDir(path); err == nil {
		paths = nil
		for _, e := range entries {
			if slices.Contains([]string{".yaml", ".yml", ".json"}, strings.ToLower(filepath.Ext(e.Name()))) && e.Name()[0] != '.' {
				paths = append(paths, filepath.Join(path, e.Name()))
			}
		}
		if paths == nil {
			return nil, fmt.Errorf("%s holds no .yaml, .yml or .json file; name the policy's file or directory", path)
		}
	}
	var problems policy.Problems
	left := maxPolicyBytes
	for _, path := range paths {
		data, err := s.readFile(path, left)
		if err != nil {
			return nil, err
		}
		left -= len(data)
		file, err := policy.NewFile(path, data)
		if more, ok := errors.AsType[policy.Problems](err); ok {
			problems = append(problems, more...)
		}
		files = append(files, file)
	}
	if problems != nil {
		return nil, problems
	}
	return policy.AttachCompose(files, func(namedIn policy.File, name string) (policy.File, error) {
		if path == "-" && slices.ContainsFunc(files, policy.HasComposePorts) {
			return policy.File{}, errors.New("an exported policy stands for the Compose files as they were")
		}
		if !filepath.IsAbs(name) {
			name = filepath.Join(filepath.Dir(namedIn.Name), name)
		}
		data, err := s.readFile(name, left)
		if err != nil {
			return policy.File{}, err
		}
		return policy.NewFile(name, data)
	})
}

func (s *session) readFile(path string, limit int) ([]byte, error) {
	f := s.stdin
	if path != "-" {
		var err error
		if f, err = os.Open(path); err != nil {
			return nil, fmt.Errorf("%w; name the policy's file or directory", err)
		}
		defer func() { _ = f.Close() }()
	}
	data, err := io.ReadAll(io.LimitReader(f, int64(limit)+1))
	if len(data) > limit {
		err = fmt.Errorf("%s takes the policy past its limit of %d MiB; move long address lists into feed groups", path, maxPolicyBytes>>20)
	}
	return data, err
}

// load reads and compiles a policy, without running its tests.
func (s *session) load(path string) (*analyze.Revision, error) {
	files, err := s.readPolicy(path)
	if err != nil {
		return nil, err
	}
	defer s.working("Compiling")()
	return analyze.Load(files, nil)
}

// checked reads a policy and puts it through the gate.
func (s *session) checked(path string) (*analyze.Revision, error) {
	files, err := s.readPolicy(path)
	if err != nil {
		return nil, err
	}
	defer s.working("Checking")()
	return analyze.Check(files, nil)
}

// pickDevice returns the device named by --device, which a policy with one device does not need.
func pickDevice(r *analyze.Revision, name string) (*policy.Device, error) {
	if name != "" {
		return r.Policy.Device(name)
	}
	devices := policy.Sorted(r.Policy.Devices)
	if len(devices) != 1 {
		return nil, usage("the policy has %s; name one with --device", plural(len(devices), "device"))
	}
	return devices[0], nil
}

// defaultDataDir is where the server keeps its state unless it is told otherwise.
func defaultDataDir() string {
	home, err := os.UserHomeDir()
	if os.Geteuid() == 0 || err != nil {
		return "/var/lib/sluice-server"
	}
	return filepath.Join(cmp.Or(os.Getenv("XDG_STATE_HOME"), filepath.Join(home, ".local", "state")), "sluice-server")
}

func (s *session) client() (*api.Client, error) {
	given := cmp.Or(s.contextFile, os.Getenv("SLUICE_CONTEXT"))
	path := cmp.Or(given, filepath.Join(defaultDataDir(), "admin.json"))
	data, err := os.ReadFile(path)
	if given == "" && errors.Is(err, fs.ErrNotExist) {
		return nil, fmt.Errorf(`%w, and there is no %s; point --context or SLUICE_CONTEXT at the admin.json that "sluice serve" wrote`, errNoServer, path)
	}
	var c api.Context
	var client *api.Client
	if err == nil {
		if json.Unmarshal(data, &c) != nil {
			err = errors.New("it is not a JSON object with a server, its authority and a token")
		}
	}
	if err == nil {
		client, err = c.Client()
	}
	if err == nil {
		return client, nil
	}
	remedy := `use the admin.json that "sluice serve" wrote, or a file from "sluice tokens create --output"`
	if errors.Is(err, fs.ErrPermission) {
		remedy = `run as its owner, or use a file of your own from "sluice tokens create --output"`
	}
	return nil, fmt.Errorf("the context %s cannot be used: %w; %s", path, err, remedy)
}

var errNoServer = errors.New("no server is named")

// orLocal is for commands that also work with no server, whose user may only have left out --local.
func orLocal(err error) error {
	if errors.Is(err, errNoServer) {
		return fmt.Errorf("%w, or add --local for this machine alone", err)
	}
	return err
}

// unanswered adds the remedy if a request failed for want of a connection.
func unanswered(err error) error {
	if op, ok := errors.AsType[*net.OpError](err); ok && op.Op == "dial" {
		return fmt.Errorf(`%w; check that "sluice serve" runs there, and that nothing on the way stops its port`, err)
	}
	return err
}

func call[Out, In any](ctx context.Context, s *session, method, route string, in In) (out Out, err error) {
	client, err := s.client()
	if err != nil {
		return out, err
	}
	defer client.Close()
	defer s.working("Waiting for the server")()
	out, err = api.Call[Out](ctx, client, method, route, in)
	return out, unanswered(err)
}

func get[Out any](ctx context.Context, s *session, route string) (Out, error) {
	return call[Out](ctx, s, http.MethodGet, route, api.Nothing{})
}

func post[Out, In any](ctx context.Context, s *session, route string, in In) (Out, error) {
	return call[Out](ctx, s, http.MethodPost, route, in)
}
