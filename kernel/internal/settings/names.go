package settings

import (
	"cmp"
	"fmt"
	"iter"
	"regexp"
	"slices"
	"strconv"
	"strings"

	"github.com/agnivade/levenshtein"

	"github.com/keelson/keelson/kernel/config"
)

var (
	namePattern  = regexp.MustCompile(`^[A-Za-z0-9][\w-]*(\.[A-Za-z0-9][\w-]*)*$`)
	wordStart    = regexp.MustCompile(`([a-z0-9])([A-Z])`)
	afterAcronym = regexp.MustCompile(`([A-Z])([A-Z](?:[a-rt-z]|s[a-z]))`) // but not the plural in URLs
	notVariable  = regexp.MustCompile(`[^A-Z0-9]`)
	firstWord    = regexp.MustCompile(`^[^\pL\pN]{0,20}[\pL\pN_./-]{0,100}`)
)

func kebab(name string) string {
	return strings.ToLower(wordStart.ReplaceAllString(afterAcronym.ReplaceAllString(name, "$1-$2"), "$1-$2"))
}

// join returns the dotted name of a key in a section, which may have no name.
func join(section, name string) string {
	if section == "" {
		return name
	}
	return section + "." + name
}

// parents yields the sections around a key, outermost first.
func parents(name string) iter.Seq[string] {
	return func(yield func(string) bool) {
		for i, c := range name {
			if c == '.' && !yield(name[:i]) {
				return
			}
		}
	}
}

// Variable returns the environment variable for a program's key: both in upper case,
// with "_" for whatever is not a letter or a digit.
func Variable(program, key string) string { return variable(program + "." + key) }

func variable(name string) string { return notVariable.ReplaceAllString(strings.ToUpper(name), "_") }

// Nearest returns the valid name that is closest to name, or "" if there are none.
func Nearest(name string, valid []string) string {
	if len(valid) == 0 {
		return ""
	}
	name = strings.ToLower(name[:min(len(name), 200)])
	distance := func(v string) int {
		if strings.HasSuffix(v, "."+name) { // the section was left out
			return 1 - 2*len(name)
		}
		// A shared beginning counts, or the shortest name would be nearest to every guess.
		shared := 0
		for shared < min(len(name), len(v)) && name[shared] == v[shared] {
			shared++
		}
		return levenshtein.ComputeDistance(name, v) - 2*shared
	}
	return slices.MinFunc(valid, func(a, b string) int { return cmp.Compare(distance(a), distance(b)) })
}

func suggest(name string, valid []string) string {
	if nearest := Nearest(name, valid); nearest != "" {
		return fmt.Sprintf(" (the nearest is %s)", nearest)
	}
	return ""
}

// showName returns a name from a source as an error may show it. It stops at the end of
// the first word, because after a mistyped separator the rest may be a secret.
func showName(name string) string {
	shown := firstWord.FindString(name)
	quoted := strconv.Quote(shown)
	if len(shown) < len(name) {
		return quoted[1:len(quoted)-1] + "..."
	}
	return quoted[1 : len(quoted)-1]
}

// showText returns a value from a source as an error may show it. A line that is indented
// too far becomes part of the value above it, so any value may hold a password.
func showText(text string) string {
	const maxShown = 100
	shown := config.URL(text).String()
	if len(shown) > maxShown {
		shown = shown[:maxShown] + "..."
	}
	return strconv.Quote(shown)
}
