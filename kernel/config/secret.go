package config

import "strconv"

const mask = "****"

// Secret is a string that is masked wherever it is printed, logged or encoded.
// Convert it to string to use it. Its key has a twin ending in "-file", which names
// a file that holds the value.
type Secret string

func (s Secret) String() string {
	if s == "" {
		return ""
	}
	return mask
}

// GoString masks the secret from %#v.
func (s Secret) GoString() string { return strconv.Quote(s.String()) }

// MarshalText masks the secret from encoders.
func (s Secret) MarshalText() ([]byte, error) { return []byte(s.String()), nil }
