package lab

import "github.com/vishvananda/netns"

// Here returns this process's own namespace as a node, which has no Links.
func (l *Lab) Here() *Node {
	n := &Node{Name: "here", lab: l}
	l.try("opening this process's namespace", func() (err error) {
		if n.ns, err = netns.Get(); err == nil {
			l.onClose(func() { _ = n.ns.Close() })
		}
		return err
	})
	return n
}
