package serving

// Break closes the socket behind the listener's back.
func (l *Listener) Break() error {
	l.mu.Lock()
	defer l.mu.Unlock()
	return l.socket.Close()
}
