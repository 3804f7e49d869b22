// Package lease gives a name to one replica at a time, on NATS JetStream. Singletons, spread
// keys and ordered subscriptions are all built on it.
//
// Each replica has one heartbeat: a key that it rewrites by compare-and-swap, seven times in
// each [Config.Duration]. A lease is another key, which names a replica. It is written once
// when it is taken, and holds for as long as that replica's heartbeat does. So the traffic
// does not grow with the number of leases.
//
// No key has a time to live, and no wall clock is read. Counting from a heartbeat, as a
// share of the duration:
//
//	 0%  the holder sends it, and the others see it a moment later
//	60%  with no later one confirmed, the holder's leases end: see [Lease.Context]
//	95%  with no later one seen, another replica empties the heartbeat's key, by
//	     compare-and-swap. If that succeeds, the holder can never renew, and its leases are free
//
// The time between the two is the [Client.Grace], in which the holder's work must stop.
// A process can be paused for longer than that, so give [Lease.Token] to any store that must
// refuse a former holder.
package lease
