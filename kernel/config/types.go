package config

import (
	"fmt"
	"math"
	"regexp"
	"strconv"
	"strings"

	"github.com/dustin/go-humanize"
)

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

// URL is one or more comma-separated URLs whose credentials are masked as a
// [Secret] is. Its key has a "-file" twin too.
type URL string

var (
	schemePattern = regexp.MustCompile(`^\s*[A-Za-z][A-Za-z0-9+.-]*://`)
	nextURL       = regexp.MustCompile(`,\s*[A-Za-z][A-Za-z0-9+.-]*://`)
	secretQuery   = regexp.MustCompile(`(?i)([?&][\w-]*(?:pass|secret|token|key)[\w-]*=)[^&,]*`)
)

// String masks by text, without parsing, since it is most needed when a password
// has made the URL invalid.
func (u URL) String() string {
	var shown strings.Builder
	for rest := string(u); rest != ""; {
		one := rest
		if at := nextURL.FindStringIndex(rest); at != nil {
			one = rest[:at[0]+1]
		}
		rest = rest[len(one):]
		if at := strings.LastIndex(one, "@"); at >= 0 {
			one = schemePattern.FindString(one) + mask + one[at:]
		}
		shown.WriteString(secretQuery.ReplaceAllString(one, "${1}"+mask))
	}
	return shown.String()
}

// GoString masks the credentials from %#v.
func (u URL) GoString() string { return strconv.Quote(u.String()) }

// MarshalText masks the credentials from encoders.
func (u URL) MarshalText() ([]byte, error) { return []byte(u.String()), nil }

// Size is a number of bytes, written as 1048576, 512KiB, 4MiB or 1GB.
type Size int64

// String gives the size exactly, in the largest binary unit that divides it.
func (s Size) String() string {
	units := []string{"", "KiB", "MiB", "GiB", "TiB"}
	for s != 0 && s%1024 == 0 && len(units) > 1 {
		s, units = s/1024, units[1:]
	}
	return strconv.FormatInt(int64(s), 10) + units[0]
}

// MarshalText gives what String does.
func (s Size) MarshalText() ([]byte, error) { return []byte(s.String()), nil }

// UnmarshalText reads a size.
func (s *Size) UnmarshalText(text []byte) error {
	n, err := humanize.ParseBytes(strings.TrimSpace(string(text)))
	// A comma is a decimal point to some, and humanize would drop it.
	if err != nil || n > math.MaxInt64 || strings.Contains(string(text), ",") {
		return fmt.Errorf("%q is not a size such as 1048576, 512KiB or 4MiB", text)
	}
	*s = Size(n)
	return nil
}
