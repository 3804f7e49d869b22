package bucket

import (
	"fmt"
	"net/url"
	"strings"
)

// Escape turns any name into one token of a key. Each byte but a letter, a digit, '-' and
// '_' becomes "=XX".
func Escape(name string) string {
	var token strings.Builder
	for _, b := range []byte(name) {
		plain := 'a' <= b && b <= 'z' || 'A' <= b && b <= 'Z' || '0' <= b && b <= '9' || b == '-' || b == '_'
		if plain {
			token.WriteByte(b)
		} else {
			fmt.Fprintf(&token, "=%02X", b)
		}
	}
	return token.String()
}

// Unescape undoes [Escape]. It reports false for a token that Escape cannot have made.
func Unescape(token string) (string, bool) {
	name, err := url.PathUnescape(strings.ReplaceAll(token, "=", "%"))
	return name, err == nil && Escape(name) == token
}
