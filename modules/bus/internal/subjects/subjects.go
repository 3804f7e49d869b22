// Package subjects checks and compares NATS-style subjects: tokens between dots,
// where a pattern may have "*" for one token and a final ">" for one or more.
package subjects

import (
	"errors"
	"fmt"
	"strings"
	"unicode/utf8"
)

// MaxLength leaves a NATS protocol line, whose overflow closes the connection, room
// for a reply subject and a group.
const MaxLength = 1024

// Check returns what is wrong with a subject, or with a pattern if wildcards is set.
func Check(subject string, wildcards bool) error {
	if len(subject) > MaxLength {
		return fmt.Errorf("it is longer than %d bytes", MaxLength)
	}
	start, ascii := 0, true
	for i := 0; i <= len(subject); i++ {
		if i == len(subject) || subject[i] == '.' {
			if i == start {
				return errors.New("it has an empty token")
			}
			start = i + 1
			continue
		}
		switch c, last := subject[i], i == len(subject)-1; {
		case c <= ' ' || c == 0x7f:
			return errors.New("it has a space or a control character")
		case c >= utf8.RuneSelf:
			ascii = false
		case c != '*' && c != '>':
		case !wildcards:
			return errors.New("it has a wildcard")
		case i != start || !last && subject[i+1] != '.':
			return errors.New("a wildcard must be a whole token")
		case c == '>' && !last:
			return errors.New(`">" must be the last token`)
		}
	}
	if !ascii && !utf8.ValidString(subject) {
		return errors.New("it is not UTF-8")
	}
	return nil
}

// CheckToken returns what keeps text from being one literal token.
func CheckToken(text string) error {
	if strings.Contains(text, ".") {
		return errors.New("it has a dot")
	}
	return Check(text, false)
}

// Covers reports whether pattern matches every subject that other does.
func Covers(pattern, other string) bool {
	for pattern != "" && other != "" {
		var p, o string
		p, pattern, _ = strings.Cut(pattern, ".")
		o, other, _ = strings.Cut(other, ".")
		if p == ">" {
			return true
		}
		if p != o && (p != "*" || o == ">") {
			return false
		}
	}
	return pattern == other
}

// Overlap reports whether some subject matches both patterns.
func Overlap(a, b string) bool {
	for a != "" && b != "" {
		var x, y string
		x, a, _ = strings.Cut(a, ".")
		y, b, _ = strings.Cut(b, ".")
		if x == ">" || y == ">" {
			return true
		}
		if x != y && x != "*" && y != "*" {
			return false
		}
	}
	return a == b
}
