package lab

import (
	"errors"
	"fmt"
	"net/netip"
	"os"
	"runtime"
	"slices"
	"sync"

	"github.com/vishvananda/netlink"
	"github.com/vishvananda/netns"
	"go4.org/netipx"
	"golang.org/x/sys/unix"
)

// Lab is a set of nodes. Building one reads straight through: the first failure is kept for Err,
// and later steps do nothing.
type Lab struct {
	mu      sync.Mutex
	err     error
	cleanup []func()
}

// New returns an empty lab. It refuses to work in a process that is not Isolated.
func New() *Lab {
	if !Isolated() {
		return &Lab{err: errors.New("the lab only runs in a private network namespace")}
	}
	return &Lab{}
}

// Err returns the first failure in building the lab.
func (l *Lab) Err() error { return l.err }

func (l *Lab) try(what string, step func() error) {
	if l.err == nil {
		if err := step(); err != nil {
			l.err = fmt.Errorf("%s: %w", what, err)
		}
	}
}

func (l *Lab) onClose(f func()) {
	l.mu.Lock()
	defer l.mu.Unlock()
	l.cleanup = append(l.cleanup, f)
}

// Close ends every process, listener and namespace of the lab.
func (l *Lab) Close() {
	l.mu.Lock()
	cleanup := l.cleanup
	l.cleanup = nil
	l.mu.Unlock()
	for _, f := range slices.Backward(cleanup) {
		f()
	}
}

// Node is one network namespace.
type Node struct {
	Name string
	// Links changes the node's links, addresses and routes.
	Links *netlink.Handle
	lab   *Lab
	ns    netns.NsHandle
	// system takes calls to the thread that holds the node's other namespaces. It is nil until Boot.
	system chan<- func()
}

// Node adds a namespace with its loopback interface up.
func (l *Lab) Node(name string) *Node {
	n := &Node{Name: name, lab: l}
	l.try("making node "+name, func() error {
		return visit(func() (err error) {
			if n.ns, err = netns.New(); err != nil {
				return err
			}
			l.onClose(func() { _ = n.ns.Close() })
			if n.Links, err = netlink.NewHandle(unix.NETLINK_ROUTE); err != nil {
				return err
			}
			l.onClose(n.Links.Close)
			return n.Links.LinkSetUp(loopback)
		})
	})
	// A new namespace copies some settings from the machine's own.
	return n.Set("ipv4/ip_forward", "0").Set("ipv4/conf/all/rp_filter", "0").Set("ipv4/conf/default/rp_filter", "0").
		Set("ipv6/conf/default/accept_dad", "0").Set("ipv4/icmp_ratemask", "0").Set("ipv6/icmp/ratelimit", "0")
}

// visit runs f on a thread that it may move to another namespace, and moves the thread back.
func visit(f func() error) error {
	runtime.LockOSThread()
	home, err := netns.Get()
	if err != nil {
		runtime.UnlockOSThread()
		return err
	}
	defer func() {
		if err := netns.Set(home); err != nil {
			panic(fmt.Sprintf("lab: a thread is stuck in another namespace: %v", err))
		}
		_ = home.Close()
		runtime.UnlockOSThread()
	}()
	return f()
}

// Do runs f in the node. Sockets and processes that f creates, on its own goroutine, stay there.
func (n *Node) Do(f func() error) error {
	return visit(func() error {
		if err := netns.Set(n.ns); err != nil {
			return err
		}
		return f()
	})
}

// Path returns a file that names the namespace for as long as the lab lives, for tools such as nsenter.
func (n *Node) Path() string { return fmt.Sprintf("/proc/%d/fd/%d", os.Getpid(), n.ns) }

// Set changes one of the node's own settings under /proc/sys/net.
func (n *Node) Set(setting, value string) *Node {
	n.lab.try("setting "+setting+" on "+n.Name, func() error {
		return n.Do(func() error { return os.WriteFile("/proc/sys/net/"+setting, []byte(value), 0o600) })
	})
	return n
}

// Forward makes the node a router.
func (n *Node) Forward() *Node {
	return n.Set("ipv4/ip_forward", "1").Set("ipv6/conf/all/forwarding", "1")
}

// Port is one end of a link: an interface, with addresses such as 10.0.0.1/24.
type Port struct {
	node  *Node
	name  string
	addrs []string
}

// Port describes an interface for Link.
func (n *Node) Port(name string, addrs ...string) Port { return Port{n, name, addrs} }

// Link joins two nodes.
func (l *Lab) Link(a, b Port) {
	l.try(fmt.Sprintf("linking %s to %s", a.node.Name, b.node.Name), func() error {
		pair := &netlink.Veth{LinkAttrs: netlink.NewLinkAttrs(), PeerName: b.name, PeerNamespace: netlink.NsFd(b.node.ns)}
		pair.Name = a.name
		if err := a.node.Links.LinkAdd(pair); err != nil {
			return err
		}
		return errors.Join(a.up(), b.up(), a.running(), b.running())
	})
}

// Share puts another node on the link that a node's interface is on, beside that node.
func (l *Lab) Share(n *Node, iface string, p Port) {
	l.try("adding "+p.node.Name+" beside "+n.Name, func() error {
		parent, err := n.Links.LinkByName(iface)
		if err != nil {
			return err
		}
		link := &netlink.Macvlan{LinkAttrs: netlink.NewLinkAttrs(), Mode: netlink.MACVLAN_MODE_BRIDGE}
		link.Name, link.ParentIndex, link.Namespace = p.name, parent.Attrs().Index, netlink.NsFd(p.node.ns)
		if err := n.Links.LinkAdd(link); err != nil {
			return err
		}
		return p.up()
	})
}

func (p Port) up() error {
	link, err := p.node.Links.LinkByName(p.name)
	if err != nil {
		return err
	}
	for _, text := range p.addrs {
		addr, err := netlink.ParseAddr(text)
		if err != nil {
			return err
		}
		addr.Flags = unix.IFA_F_NODAD
		if err := p.node.Links.AddrAdd(link, addr); err != nil {
			return err
		}
	}
	return p.node.Links.LinkSetUp(link)
}

// running asks for the link's state, which makes the kernel act on its carrier now and not within a second.
func (p Port) running() error {
	_, err := p.node.Links.LinkByName(p.name)
	return err
}

// Route sends prefixes to a neighbour. With none given, it is the default route of the neighbour's family.
func (n *Node) Route(via string, prefixes ...string) *Node {
	n.lab.try("adding a route on "+n.Name, func() error {
		gateway := netip.MustParseAddr(via).AsSlice()
		if len(prefixes) == 0 {
			return n.Links.RouteReplace(&netlink.Route{Gw: gateway})
		}
		for _, prefix := range prefixes {
			if err := n.Links.RouteReplace(&netlink.Route{Dst: netipx.PrefixIPNet(netip.MustParsePrefix(prefix)), Gw: gateway}); err != nil {
				return err
			}
		}
		return nil
	})
	return n
}
