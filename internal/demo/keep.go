package demo

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"net"
	"os"
	"strings"

	"sluice/internal/api"
	"sluice/internal/lab"
)

// doorDescriptor is the listener on the machine's loopback that Run handed in.
const doorDescriptor = 3

// linger keeps the fleet running until the context ends.
func (s *stage) linger(ctx context.Context) error {
	door, err := net.FileListener(os.NewFile(doorDescriptor, "door"))
	if err != nil {
		return err
	}
	defer func() { _ = door.Close() }()
	go func() {
		for conn, err := door.Accept(); err == nil; conn, err = door.Accept() {
			go s.relay(ctx, conn)
		}
	}()

	var admin api.Context
	data, err := os.ReadFile(s.Context())
	if err = errors.Join(err, json.Unmarshal(data, &admin)); err != nil {
		return err
	}
	admin.Server = "https://" + door.Addr().String()
	data, _ = json.Marshal(admin) // Strings always marshal.
	if err := s.Write("context.json", string(data)); err != nil {
		return err
	}

	// Someone who is not root outside has to enter the user namespace too.
	enter := "nsenter"
	if users, _ := os.ReadFile("/proc/self/uid_map"); !strings.HasSuffix(string(users), " 4294967295\n") {
		enter += fmt.Sprintf(" --preserve-credentials --user=/proc/%d/ns/user", os.Getpid())
	}
	s.say("\nThe fleet keeps running. In another terminal:\n")
	s.say("  export SLUICE_CONTEXT=%s", s.Path("context.json"))
	s.say("  %s status", s.Binary)
	s.say("  %s apply %s --wait\n", s.Binary, s.Path("policy.yaml"))
	s.say("To get a shell on one of the machines:\n")
	for _, n := range []*lab.Node{s.office, s.edge, s.core, s.servers, s.git, s.internet} {
		s.say("  %s --net=%s   # %s", enter, n.Path(), n.Name)
	}
	s.say("\nPress Ctrl-C here to end it and remove everything.")
	<-ctx.Done()
	return nil
}

func (s *stage) relay(ctx context.Context, outside net.Conn) {
	defer func() { _ = outside.Close() }()
	inside, err := s.Control.Dial(ctx, "", serverAddress)
	if err != nil {
		return
	}
	go func() {
		_, _ = io.Copy(inside, outside) // Either end may hang up.
		_ = inside.Close()
	}()
	_, _ = io.Copy(outside, inside)
}
