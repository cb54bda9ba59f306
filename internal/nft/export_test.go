package nft

// LimitBatches has the socket take no more than one in a user namespace with a low net.core.wmem_max would.
func (k *Kernel) LimitBatches(bytes int) { k.socket.most = bytes }
