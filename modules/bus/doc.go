// Package bus is messaging for application code: publish and subscribe, queue groups,
// request and reply, and durable delivery. A program gets a [*Bus] by listing
// natsbus.Module or membus.Module.
//
// The subject decides the guarantee. A message whose subject is in a declared
// [Stream] is stored before Publish returns, and subscriptions to such subjects get
// it at least once. Any other message goes at most once to whoever is subscribed.
//
// There are five ways to receive:
//
//	Subscription    an option: for the life of the program
//	Bus.Subscribe   attached and detached at run time
//	Bus.Set         one for each key of a set that changes, such as tenants
//	Bus.Consume     run by the caller, who is told when it opens and when it is lost
//	Bus.Listen      read by the caller, message by message, for a short while
//
// The first three are children of the service bus.subscriptions, which restarts them
// and reports them by name.
//
// docs/architecture.md follows a message through the files of this package.
//
// [Backend] and the types that it names are for those who write a backend, and
// package bustest tests one.
package bus
