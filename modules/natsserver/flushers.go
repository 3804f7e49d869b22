package natsserver

import (
	"reflect"
	"sync"

	"github.com/nats-io/nats-server/v2/server"
)

// endFlushers makes a shutdown prompt however many consumers there are.
//
// Shutdown takes the consumers in turn. It tells each one's flusher goroutine to end,
// sleeps for 10 ms if that has not happened yet, and then writes whatever state is
// unsaved. This does the first step for all at once, so there is nothing to sleep for,
// and leaves the writing to Shutdown.
//
// The server exports no way to its stores, so this closes a private channel. That could
// mean something else in another release, so it is called only for [testedVersions].
func endFlushers(ns *server.Server) {
	info, err := ns.Jsz(&server.JSzOptions{Accounts: true, Limit: 1 << 30})
	if err != nil {
		return
	}
	for _, detail := range info.AccountDetails {
		account, err := ns.LookupAccount(detail.Id)
		if err != nil {
			continue
		}
		for _, stream := range streamsOf(account) {
			if store := stream.Store(); store != nil {
				for consumer := range store.Consumers() {
					withField(reflect.ValueOf(consumer), "qch", endFlusher)
				}
			}
		}
	}
}

func endFlusher(field reflect.Value) {
	if quit, _ := field.Interface().(chan struct{}); quit != nil {
		close(quit)
		field.SetZero() // as the store's own Stop does, which then does not close it again
	}
}

type storeOwner interface{ Store() server.StreamStore }

func streamsOf(account *server.Account) map[string]storeOwner {
	streams := map[string]storeOwner{}
	var jetStream reflect.Value
	withField(reflect.ValueOf(account), "js", func(field reflect.Value) { jetStream = reflect.ValueOf(field.Interface()) })
	withField(jetStream, "streams", func(field reflect.Value) {
		if field.Kind() != reflect.Map {
			return
		}
		for name, value := range field.Seq2() {
			if stream, ok := value.Interface().(storeOwner); ok {
				streams[name.String()] = stream
			}
		}
	})
	return streams
}

// withField calls f with an unexported field of the struct that owner points to, under
// that struct's lock mu. It does nothing unless both exist.
func withField(owner reflect.Value, name string, f func(reflect.Value)) {
	if owner.Kind() != reflect.Pointer || owner.Elem().Kind() != reflect.Struct {
		return
	}
	mu, field := owner.Elem().FieldByName("mu"), owner.Elem().FieldByName(name)
	if !mu.IsValid() || !field.IsValid() {
		return
	}
	pointer := func(v reflect.Value) reflect.Value { return reflect.NewAt(v.Type(), v.Addr().UnsafePointer()) }
	if lock, ok := pointer(mu).Interface().(sync.Locker); ok {
		lock.Lock()
		defer lock.Unlock()
		f(pointer(field).Elem())
	}
}
