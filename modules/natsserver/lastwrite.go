package natsserver

import (
	"cmp"
	"time"

	"github.com/nats-io/nats-server/v2/server"
)

// LastWrite returns the sequence and the time of the last message that a stream stored, without a request.
// known is false unless this server is sure to have the stream that its client means by that name.
func (s *Server) LastWrite(stream string) (sequence uint64, at time.Time, known bool) {
	g := s.running.Load()
	if g == nil || g.soleAccount == "" {
		return 0, at, false
	}
	state, known := g.streamState(g.soleAccount, stream)
	return state.LastSeq, state.LastTime, known
}

// soleAccount returns the name of the one account that can have streams, if the server has no
// link to any other server. It must be given options that no server has used.
func soleAccount(o *server.Options) string {
	if forwards(o) || o.Cluster.Port != 0 || o.Gateway.Port != 0 {
		return ""
	}
	for _, account := range o.Accounts {
		if account.Name != cmp.Or(o.SystemAccount, server.DEFAULT_SYSTEM_ACCOUNT) {
			return account.Name
		}
	}
	return server.DEFAULT_GLOBAL_ACCOUNT
}
