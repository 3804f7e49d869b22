package gateway

import (
	"encoding/base64"
	"fmt"
	"maps"
	"net"
	"net/http"
	"net/netip"
	"slices"
	"strings"

	"github.com/grpc-ecosystem/grpc-gateway/v2/runtime"
	"google.golang.org/grpc/metadata"

	"github.com/keelson/keelson/modules/internal/relay"
)

// metadataKey says whether a request's header is passed on as metadata, and under which key.
func (c *Config) metadataKey(header string) (key string, forwarded bool) {
	// The mux sends Authorization in any case.
	if header != "Authorization" && containsFold(c.ForwardHeaders, header) {
		return header, true
	}
	return runtime.DefaultHeaderMatcher(header)
}

// headerName returns the header that carries a key of a reply's metadata.
func (c *Config) headerName(key string) (header string, forwarded bool) {
	if c.isReplyHeader(key) {
		return key, true
	}
	return runtime.MetadataHeaderPrefix + key, true
}

// isReplyHeader reports whether a method may set the header of this name directly.
func (c *Config) isReplyHeader(key string) bool {
	switch key {
	case "cache-control", "content-disposition", "content-language", "content-location", "content-security-policy",
		"deprecation", "etag", "expires", "last-modified", "link", "location", "retry-after", "set-cookie", "sunset",
		"vary", "www-authenticate", "x-content-type-options":
		return true
	}
	return containsFold(c.ReplyHeaders, key)
}

// isFramingHeader reports whether only the HTTP server can set a header correctly.
func isFramingHeader(name string) bool {
	return containsFold([]string{"connection", "content-length", "content-type", "keep-alive", "te", "trailer", "transfer-encoding", "upgrade"}, name)
}

func containsFold(names []string, name string) bool {
	return slices.ContainsFunc(names, func(other string) bool { return strings.EqualFold(other, name) })
}

// moveReplyHeaders takes the ordinary headers out of a call's trailers, while the reply
// has not begun. A method sets them there to keep a gRPC client's retry policy working.
func (x *exchange) moveReplyHeaders(trailer metadata.MD) {
	for key, values := range trailer {
		if x.gen.config.isReplyHeader(key) {
			for _, value := range values {
				x.Header().Add(key, value)
			}
			delete(trailer, key)
		}
	}
}

// forHTTP drops from a reply's metadata what HTTP says in its own way, and encodes what
// a header cannot hold.
func forHTTP(md metadata.MD) metadata.MD {
	for key, values := range md {
		switch {
		case key == "content-type", key == relay.RequestID, key == relay.Opened, key == relay.StatusDetails:
			delete(md, key)
		case strings.HasSuffix(key, "-bin"):
			encoded := make([]string, len(values))
			for i, value := range values {
				encoded[i] = base64.StdEncoding.EncodeToString([]byte(value))
			}
			md[key] = encoded
		}
	}
	return md
}

// nameClientOnce makes the metadata x-forwarded-for hold only the client's address. The
// mux appends RemoteAddr to the header, but the HTTP server has already resolved that.
func nameClientOnce(r *http.Request) {
	if r.Header["X-Forwarded-For"] != nil {
		r.Header = maps.Clone(r.Header)
		delete(r.Header, "X-Forwarded-For")
	}
	if _, _, err := net.SplitHostPort(r.RemoteAddr); err == nil {
		return
	}
	if ip, err := netip.ParseAddr(r.RemoteAddr); err == nil { // as middleware may leave it
		r.RemoteAddr = netip.AddrPortFrom(ip, 0).String()
	}
}

// asciiHeaders returns h, or a copy in which the bytes that metadata cannot hold are
// percent-encoded. The mux would drop such a header whole, and so lose a session
// because some other cookie has an accent.
func asciiHeaders(h http.Header) http.Header {
	result, copied := h, false
	for name, values := range h {
		for i, value := range values {
			if !strings.ContainsFunc(value, isNotPrintableASCII) {
				continue
			}
			if !copied {
				result, copied = h.Clone(), true
			}
			result[name][i] = percentEncode(value)
		}
	}
	return result
}

func isNotPrintableASCII(r rune) bool { return r < ' ' || r > '~' }

func percentEncode(value string) string {
	var encoded strings.Builder
	for _, b := range []byte(value) {
		switch {
		case b == '\t':
			encoded.WriteByte(' ')
		case isNotPrintableASCII(rune(b)):
			fmt.Fprintf(&encoded, "%%%02X", b)
		default:
			encoded.WriteByte(b)
		}
	}
	return encoded.String()
}
