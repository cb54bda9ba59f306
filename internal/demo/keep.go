package demo

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"net"
	"os"
	"strings"

	"sluice/internal/api"
	"sluice/internal/lab"
)

// The listeners on the machine's loopback that Run handed in.
const (
	doorDescriptor = 3 + iota
	consoleDescriptor
)

// linger keeps the fleet running until the context ends.
func (s *stage) linger(ctx context.Context) error {
	door, err := net.FileListener(os.NewFile(doorDescriptor, "door"))
	consoleDoor, consoleErr := net.FileListener(os.NewFile(consoleDescriptor, "console"))
	if err = errors.Join(err, consoleErr, s.furnish(ctx)); err != nil {
		return err
	}
	defer func() { _ = door.Close() }()
	go func() {
		for conn, err := door.Accept(); err == nil; conn, err = door.Accept() {
			go s.Control.Relay(ctx, conn, serverAddress)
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

	stop, err := s.serveConsole(consoleDoor, admin.CA)
	if err != nil {
		return err
	}
	defer func() { _ = stop() }()
	var visitor api.NewToken
	made, err := s.Run(ctx, "tokens", "create", "demo", "--role", "admin", "--json")
	if err = errors.Join(err, json.Unmarshal([]byte(made), &visitor)); err != nil {
		return err
	}

	// Someone who is not root outside has to enter the user namespace too.
	enter := "nsenter"
	if users, _ := os.ReadFile("/proc/self/uid_map"); !strings.HasSuffix(string(users), " 4294967295\n") {
		enter += fmt.Sprintf(" --preserve-credentials --user=/proc/%d/ns/user", os.Getpid())
	}
	// A browser sends what follows "#" to nobody, and the token ends with the demo.
	s.say("\nThe fleet keeps running. This opens its console, signed in:\n")
	s.say("  http://%s/#token=%s\n", consoleDoor.Addr(), visitor.Token)
	s.say("To watch a rollout wait there, freeze core's agent, roll back one revision under History, and thaw it:\n")
	s.say("  kill -STOP %d\n  kill -CONT %[1]d\n", s.agents[s.core].ID())
	s.say("For commands, in another terminal:\n")
	s.say("  export SLUICE_CONTEXT=%s", s.Path("context.json"))
	s.say("  %s status", s.Binary)
	s.say("  %s apply %s --wait\n", s.Binary, s.Path("policy.yaml"))
	s.say("To get a shell on one of the machines:\n")
	for _, n := range []*lab.Node{s.office, s.edge, s.core, s.servers, s.git, s.internet} {
		s.say("  %s --net=%s   # %s", enter, n.Path(), n.Name)
	}
	s.say("\nPress Ctrl-C here to end it and remove everything.")
	s.bustle(ctx)
	<-ctx.Done()
	return nil
}
