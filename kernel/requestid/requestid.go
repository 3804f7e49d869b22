// Package requestid keeps the id of a request in its context. The servers put it there, the
// clients and the bus pass it on, and the kernel's *slog.Logger logs it.
package requestid

import (
	"context"
	"encoding/binary"
	"encoding/hex"
	"math/rand/v2"
	"strings"
)

// Header carries the id in HTTP and on the bus. gRPC's metadata has it in lower case.
const Header = "X-Request-Id"

const maxLength = 128

// Key is the context key of the id, whose value is a *string. It is exported for a server
// whose own context type answers for it, to save an allocation.
type Key struct{}

// From returns the id of ctx, or "" if it has none.
func From(ctx context.Context) string {
	if id, ok := ctx.Value(Key{}).(*string); ok {
		return *id
	}
	return ""
}

// With returns ctx with that id. If the id is not [Valid], it returns ctx as it is.
func With(ctx context.Context, id string) context.Context {
	if !Valid(id) {
		return ctx
	}
	kept := id // only this copy escapes, so a call with no id allocates nothing
	return context.WithValue(ctx, Key{}, &kept)
}

// New returns a random id.
func New() string {
	var random [16]byte
	var text [32]byte
	binary.LittleEndian.PutUint64(random[:], rand.Uint64())
	binary.LittleEndian.PutUint64(random[8:], rand.Uint64())
	hex.Encode(text[:], random[:])
	return string(text[:])
}

// Valid reports whether an id is safe to log and to send on: 1 to 128 ASCII letters, digits and "-_.:=+/@".
func Valid(id string) bool {
	return id != "" && len(id) <= maxLength && !strings.ContainsFunc(id, func(r rune) bool {
		return (r < 'a' || r > 'z') && (r < 'A' || r > 'Z') && (r < '0' || r > '9') && !strings.ContainsRune("-_.:=+/@", r)
	})
}
