package config

import (
	"regexp"
	"strconv"
	"strings"
)

// URL is one or more comma-separated URLs, or a connection string such as
// "host=db password=x", whose credentials are masked as a [Secret] is. Its key has a
// "-file" twin too.
type URL string

const scheme = `[A-Za-z][A-Za-z0-9+.:-]*://`

var (
	schemePattern = regexp.MustCompile(`^\s*` + scheme)
	nextURL       = regexp.MustCompile(`,\s*` + scheme)
	// notAPort matches what follows a colon after the scheme, if it is not a port. That is a
	// password whose "@" is missing.
	notAPort = regexp.MustCompile(`^\s*` + scheme + `[^/:@\[?;]*:(\d*[^\d/?;,#\s].*)`)
	// secretParameter matches the name of a secret, up to where its value begins.
	secretParameter = regexp.MustCompile(`(?i)(?:pass|pwd|secret|token|key|sig|credential|auth|jwt|\bcode\b)[\w.-]*\s*(?:=|%3D)\s*` +
		`|(?:^|[\s{,;"'])[\w-]*(?:password|passwd|pwd|secret|token)["']?\s*:\s*`)
	// webPath matches the path of a web address, and pathToken a part of it that may be a
	// token, as in the address of a webhook.
	webPath   = regexp.MustCompile(`(?i)\b(?:https?|wss?)://[^/?#\s]*(/[^?#,\s]*)`)
	pathToken = regexp.MustCompile(`[\w-]{20,}`)
	// plainParameter matches the beginning of a parameter that is known not to be a secret.
	plainParameter = regexp.MustCompile(`(?i)[&;,\s](?:host|hostaddr|server|port|user|username|user id|uid|db|dbname|database|` +
		`ssl|sslmode|tls|encrypt|timeout|connect_timeout|application_name)=`)
)

// String masks by text, without parsing, since it is most needed when a password has made
// the URL invalid. Where it cannot tell how far a secret goes, it masks too much.
func (u URL) String() string {
	text := string(u)
	hidden := make([]bool, len(text))
	begin := 0
	for _, next := range nextURL.FindAllStringIndex(text, -1) {
		// A comma and a scheme can also be part of a password.
		one := text[begin:next[0]]
		if !strings.Contains(one, "@") && notAPort.MatchString(one) {
			break
		}
		hideUserInfo(one, hidden[begin:])
		begin = next[0] + 1
	}
	hideUserInfo(text[begin:], hidden[begin:])
	hideParameters(text, hidden)
	hidePathTokens(text, hidden)

	var shown strings.Builder
	for i := range len(text) {
		if !hidden[i] {
			shown.WriteByte(text[i])
		} else if i == 0 || !hidden[i-1] {
			shown.WriteString(mask)
		}
	}
	return shown.String()
}

func hide(hidden []bool) {
	for i := range hidden {
		hidden[i] = true
	}
}

// hideUserInfo marks the user and the password of one URL as hidden.
func hideUserInfo(text string, hidden []bool) {
	if at := strings.LastIndex(text, "@"); at >= 0 {
		hide(hidden[len(schemePattern.FindString(text)):at])
	} else if match := notAPort.FindStringSubmatchIndex(text); match != nil {
		hide(hidden[match[2]:len(text)])
	}
}

// hideParameters marks the values of parameters such as password= as hidden.
func hideParameters(text string, hidden []bool) {
	for from := 0; from < len(text); {
		name := secretParameter.FindStringIndex(text[from:])
		if name == nil {
			return
		}
		from += name[1]
		length := secretLength(text[from:])
		hide(hidden[from : from+length])
		from += length
	}
}

// hidePathTokens marks the long parts of a path as hidden, unless they are words in lower case.
func hidePathTokens(text string, hidden []bool) {
	for _, path := range webPath.FindAllStringSubmatchIndex(text, -1) {
		for _, token := range pathToken.FindAllStringIndex(text[path[2]:path[3]], -1) {
			begin, end := path[2]+token[0], path[2]+token[1]
			if strings.Trim(text[begin:end], "abcdefghijklmnopqrstuvwxyz-_") != "" {
				hide(hidden[begin:end])
			}
		}
	}
}

// secretLength returns how much of rest may belong to the secret that begins it. Each kind
// of connection string quotes in its own way, so a secret with quotes takes all the rest.
func secretLength(rest string) int {
	next := plainParameter.FindStringIndex(rest)
	if next == nil || strings.ContainsAny(rest[:next[0]], `'"{\`) {
		return len(rest)
	}
	return next[0]
}

// GoString masks the credentials from %#v.
func (u URL) GoString() string { return strconv.Quote(u.String()) }

// MarshalText masks the credentials from encoders.
func (u URL) MarshalText() ([]byte, error) { return []byte(u.String()), nil }
