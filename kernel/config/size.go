package config

import (
	"fmt"
	"math"
	"regexp"
	"strconv"
	"strings"

	"github.com/dustin/go-humanize"
)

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

// unclearSize matches a comma, and a point in a number of plain bytes. Each is a decimal
// point to some people and groups thousands for others.
var unclearSize = regexp.MustCompile(`,|\.\d*\s*[bB]?\s*$`)

// UnmarshalText reads a size.
func (s *Size) UnmarshalText(text []byte) error {
	n, err := humanize.ParseBytes(strings.TrimSpace(string(text)))
	if err != nil || n > math.MaxInt64 || unclearSize.Match(text) {
		return fmt.Errorf("%q is not a size such as 1048576, 512KiB or 4MiB", URL(text))
	}
	*s = Size(n)
	return nil
}
