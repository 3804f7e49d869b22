package settings

import (
	"encoding"
	"errors"
	"fmt"
	"io/fs"
	"math"
	"math/big"
	"net/url"
	"reflect"
	"regexp"
	"slices"
	"strconv"
	"strings"
	"time"

	"github.com/keelson/keelson/kernel/config"
)

// decodeScalar reads text into out, which is the zero value of a type that isScalar.
func decodeScalar(text string, out reflect.Value) (err error) {
	trimmed := strings.TrimSpace(text)
	switch into := out.Addr().Interface().(type) {
	case *time.Duration:
		*into, err = parseDuration(trimmed)
	case *fs.FileMode:
		*into, err = parseMode(trimmed)
	case *config.Size:
		err = into.UnmarshalText([]byte(wholeNumber(trimmed)))
	case *url.URL:
		err = parseURL(trimmed, into)
	case **time.Location:
		*into, err = parseZone(trimmed)
	case encoding.TextUnmarshaler:
		err = into.UnmarshalText([]byte(text))
	default:
		err = decodeKind(text, out)
	}
	return err
}

func decodeKind(text string, out reflect.Value) error {
	trimmed := strings.TrimSpace(text)
	digits := func() string { return wholeNumber(strings.ReplaceAll(trimmed, "_", "")) }
	var err error
	switch {
	case out.Kind() == reflect.String:
		out.SetString(text)
	case out.Kind() == reflect.Bool:
		on := slices.Contains([]string{"true", "yes", "on", "1"}, strings.ToLower(trimmed))
		if !on && !slices.Contains([]string{"false", "no", "off", "0"}, strings.ToLower(trimmed)) {
			return fmt.Errorf("%s is neither true nor false", showText(text))
		}
		out.SetBool(on)
	case out.CanInt():
		var n int64
		n, err = strconv.ParseInt(digits(), 10, out.Type().Bits())
		out.SetInt(n)
	case out.CanUint():
		var n uint64
		n, err = strconv.ParseUint(strings.TrimPrefix(digits(), "+"), 10, out.Type().Bits())
		out.SetUint(n)
	default:
		var x float64
		x, err = strconv.ParseFloat(trimmed, out.Type().Bits())
		if math.IsNaN(x) { // it would pass every comparison that a Validate method makes
			return fmt.Errorf("%s is not a number", showText(text))
		}
		out.SetFloat(x)
	}
	if err != nil {
		return fmt.Errorf("%s is not a valid %v: %w", showText(text), out.Kind(), errors.Unwrap(err))
	}
	return nil
}

// floatNotation matches a number that a tool has passed through a float, such as 1e+06 from
// Helm or 8.0. It does not match 1.000, which is a thousand to some.
var floatNotation = regexp.MustCompile(`^[+-]?\d{1,20}(\.0|(\.\d{1,20})?[eE]\+?\d{1,2})$`)

// wholeNumber returns the digits of a whole number in float notation, and any other text
// as it is.
func wholeNumber(text string) string {
	if !floatNotation.MatchString(text) {
		return text
	}
	if number, ok := new(big.Rat).SetString(text); ok && number.IsInt() {
		return number.Num().String()
	}
	return text
}

func parseDuration(text string) (time.Duration, error) {
	d, err := time.ParseDuration(text)
	if err == nil {
		return d, nil
	}
	if _, err := time.ParseDuration(text + "s"); err == nil && !strings.ContainsAny(text, "hmsnuµμ") {
		return 0, fmt.Errorf("the duration %q needs a unit, as in %[1]ss or %[1]sms", text)
	}
	return 0, fmt.Errorf("%s is not a duration such as 500ms, 30s or 1h30m", showText(text))
}

// specialBits pairs the bits of chmod's fourth digit with Go's, which are elsewhere.
var specialBits = map[uint64]fs.FileMode{0o4000: fs.ModeSetuid, 0o2000: fs.ModeSetgid, 0o1000: fs.ModeSticky}

func parseMode(text string) (fs.FileMode, error) {
	n, err := strconv.ParseUint(strings.TrimPrefix(text, "0o"), 8, 12)
	if err != nil {
		return 0, fmt.Errorf("%s is not a file mode in octal, such as 0640 or 2775", showText(text))
	}
	mode := fs.FileMode(n).Perm()
	for chmodBit, goBit := range specialBits {
		if n&chmodBit != 0 {
			mode |= goBit
		}
	}
	return mode, nil
}

func formatMode(mode fs.FileMode) string {
	n := uint64(mode.Perm())
	for chmodBit, goBit := range specialBits {
		if mode&goBit != 0 {
			n |= chmodBit
		}
	}
	return fmt.Sprintf("%#o", n)
}

// hostAndPort matches an address that url.Parse would take for a scheme and an opaque part.
var hostAndPort = regexp.MustCompile(`^[\w.-]+:\d+(/|$)`)

func parseURL(text string, into *url.URL) error {
	parsed, err := url.Parse(text)
	if err != nil || text != "" && parsed.Scheme == "" && !strings.HasPrefix(text, "/") || hostAndPort.MatchString(text) {
		// The library's reason is left out, because it quotes parts of the text.
		return fmt.Errorf("%s is not a URL such as https://example.com/path", showText(text))
	}
	*into = *parsed
	return nil
}

func parseZone(text string) (*time.Location, error) {
	zone, err := time.LoadLocation(text)
	if err != nil {
		return nil, fmt.Errorf("%s is not a time zone such as UTC or Europe/Berlin (on a system with no zone files, import time/tzdata)", showText(text))
	}
	return zone, nil
}

// encodeScalar returns the text that decodeScalar reads as v.
func encodeScalar(v reflect.Value) any {
	addressable := reflect.New(v.Type())
	addressable.Elem().Set(v)
	switch value := addressable.Interface().(type) {
	case *fs.FileMode:
		return formatMode(*value)
	case *time.Duration:
		return value.String()
	case *url.URL:
		return value.String()
	case **time.Location:
		return (*value).String()
	case encoding.TextMarshaler:
		if text, err := value.MarshalText(); err == nil && isUnmarshaler(v.Type()) {
			return string(text)
		}
	}
	switch { // a String method is of no use here unless UnmarshalText reads its text back
	case isUnmarshaler(v.Type()):
		return fmt.Sprint(v.Interface())
	case v.Kind() == reflect.Bool:
		return literal(strconv.FormatBool(v.Bool()))
	case v.CanInt():
		return literal(strconv.FormatInt(v.Int(), 10))
	case v.CanUint():
		return literal(strconv.FormatUint(v.Uint(), 10))
	case v.CanFloat():
		return literal(strconv.FormatFloat(v.Float(), 'g', -1, v.Type().Bits()))
	}
	return v.String()
}
