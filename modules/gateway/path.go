package gateway

import (
	"cmp"
	"net/url"
	"regexp"
	"strings"
)

// A variable of several segments, such as {name=**}, keeps "%2F" as it is, so that a
// slash inside a segment differs from one between two. The text "%2F", which a client
// sends as "%252F", would then get the same value. So that text stays escaped too, as
// does "%252F" and so on. The mux cannot do this, so the path is escaped once more
// before it, and variables of one segment are put right afterwards.
var (
	textLikeSlash        = regexp.MustCompile(`%25((?:(?:2|%32)(?:5|%35))*(?:2|%32)(?:[Ff]|%46|%66))`) // in an escaped path
	escapedTextLikeSlash = regexp.MustCompile(`%25((?:25)*2[Ff])`)                                     // in a variable's value
)

// escapeTextLikeSlash returns u, or a copy for the mux.
func escapeTextLikeSlash(u *url.URL) *url.URL {
	if !strings.Contains(u.Path, "%2") {
		return u
	}
	escaped := *u
	escaped.RawPath = textLikeSlash.ReplaceAllString(cmp.Or(u.RawPath, u.EscapedPath()), "%2525$1")
	return &escaped
}

// unescapeTextLikeSlash undoes that in the variables of one segment. The pattern is as
// the mux prints it, such as "/v1/{shelf=*}/{name=**}".
func unescapeTextLikeSlash(pattern string, variables map[string]string) {
	for name, value := range variables {
		if strings.Contains(value, "%25") && strings.Contains(pattern, "{"+name+"=*}") {
			variables[name] = escapedTextLikeSlash.ReplaceAllString(value, "%$1")
		}
	}
}
