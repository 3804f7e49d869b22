package grpcserver

import (
	"strings"

	"golang.org/x/net/http/httpguts"
	"google.golang.org/grpc"
	"google.golang.org/grpc/metadata"
)

// What a client and a server add to the metadata that they are given.
const (
	authority   = "in-process"
	contentType = "application/grpc"
	userAgent   = "grpc-go/" + grpc.Version

	acceptEncodingKey = "grpc-accept-encoding"
)

// reserved reports whether the transport keeps a key to itself.
func reserved(key string) bool {
	switch key {
	case "content-type", "user-agent", "te", "grpc-message-type", "grpc-encoding", "grpc-message", "grpc-status", "grpc-timeout":
		return true
	}
	return strings.HasPrefix(key, ":")
}

// arrivesUnchanged reports whether the transport would neither refuse nor alter a
// request's metadata.
func arrivesUnchanged(md metadata.MD, limit int) bool {
	const perField, transportsOwn = 32, 1024 // as HTTP/2 counts, and an upper bound
	size := transportsOwn
	for key, values := range md {
		if reserved(key) || key == "host" || key == "connection" || key == acceptEncodingKey || !validKey(key) {
			return false
		}
		binary := strings.HasSuffix(key, "-bin")
		for _, value := range values {
			size += perField + len(key) + len(value)
			if binary {
				size += len(value)/3 + 2
			} else if strings.ContainsFunc(value, func(r rune) bool { return r < ' ' || r > '~' }) {
				return false
			}
		}
	}
	return size <= limit
}

func validKey(key string) bool {
	for _, c := range []byte(key) {
		if (c < 'a' || c > 'z') && (c < '0' || c > '9') && c != '-' && c != '_' && c != '.' {
			return false
		}
	}
	return key != ""
}

// deliver adds to a reply's metadata what the transport would carry of md, and
// reports whether the client would accept it.
func deliver(into *metadata.MD, md metadata.MD) (valid bool) {
	if *into == nil {
		*into = make(metadata.MD, len(md)+1)
	}
	valid = true
	for key, values := range md {
		if reserved(key) {
			continue
		}
		for _, value := range values {
			valid = valid && httpguts.ValidHeaderFieldName(key) && key == strings.ToLower(key) &&
				(strings.HasSuffix(key, "-bin") || httpguts.ValidHeaderFieldValue(value))
			(*into)[key] = append((*into)[key], value)
		}
	}
	return valid
}
