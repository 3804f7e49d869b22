package spans

import (
	"maps"
	"net/http"
	"slices"
	"strings"
)

// HTTPHeader is a [Carrier] made of HTTP headers.
type HTTPHeader http.Header

// Get returns the values of key, joined by commas.
func (h HTTPHeader) Get(key string) string { return strings.Join(http.Header(h).Values(key), ",") }

// Set replaces the values of key.
func (h HTTPHeader) Set(key, value string) { http.Header(h).Set(key, value) }

// Keys lists the keys.
func (h HTTPHeader) Keys() []string { return slices.Collect(maps.Keys(h)) }
