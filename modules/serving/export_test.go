package serving

// Break closes the socket without telling the listener.
func (l *Listener) Break() error {
	l.mu.Lock()
	defer l.mu.Unlock()
	return l.sockets[0].Close()
}

// ParseProxies reads the value of trusted-proxies.
var ParseProxies = parseProxies
