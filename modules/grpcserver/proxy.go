package grpcserver

import (
	"context"
	"net"
	"slices"

	"google.golang.org/grpc/metadata"
	"google.golang.org/grpc/peer"

	"github.com/keelson/keelson/modules/serving"
)

const forwardedForKey, realIPKey, trueClientIPKey = "x-forwarded-for", "x-real-ip", "true-client-ip"

// resolveClient returns the context of a call from a socket, with a peer and metadata
// that the client cannot have forged.
func resolveClient(ctx context.Context, proxies serving.Proxies, from *peer.Peer) context.Context {
	forwardingKeys := []string{forwardedForKey, realIPKey, trueClientIPKey, "x-forwarded-host", "x-forwarded-proto", "forwarded"}
	// Most calls have none of them, and are spared a copy of their metadata.
	if !slices.ContainsFunc(forwardingKeys, func(key string) bool { return metadata.ValueFromIncomingContext(ctx, key) != nil }) {
		return ctx
	}
	md, _ := metadata.FromIncomingContext(ctx)
	if !proxies.Trusts(from.Addr) {
		for _, key := range forwardingKeys {
			delete(md, key)
		}
		return metadata.NewIncomingContext(ctx, md)
	}
	client, found := proxies.Client(md[forwardedForKey])
	delete(md, forwardedForKey)
	if found {
		md.Set(forwardedForKey, client.Addr().String())
		for _, key := range []string{realIPKey, trueClientIPKey} {
			if md[key] != nil { // a proxy that does not set it passes on the client's own
				md.Set(key, client.Addr().String())
			}
		}
		resolved := *from
		resolved.Addr = net.TCPAddrFromAddrPort(client)
		ctx = peer.NewContext(ctx, &resolved)
	}
	return metadata.NewIncomingContext(ctx, md)
}
