package settings

import (
	"maps"
	"reflect"
	"regexp"
	"slices"
	"strings"
)

// Environment turns the result of os.Environ into a map.
func Environment(pairs []string) map[string]string {
	environment := make(map[string]string, len(pairs))
	for _, pair := range slices.Backward(pairs) { // the first of two wins, as for os.Getenv
		name, value, _ := strings.Cut(pair, "=")
		environment[name] = value
	}
	return environment
}

// environmentLayer reads the variable of each key, and no other. An empty one counts only
// for a key that holds text or a list.
func (r *Reader) environmentLayer() *layer {
	l := &layer{keys: r.keys}
	environment := withoutServiceLinks(r.process.Environment)
	for _, k := range r.keys.list {
		name := Variable(r.process.Name, k.name)
		text, isSet := environment[name]
		if !isSet || text == "" && !k.holdsText() && k.typ.Kind() != reflect.Slice {
			continue
		}
		if linkAddress.MatchString(text) && linkPort.MatchString(name) && strings.HasSuffix(k.typeName(), "int") {
			continue // a link, although its other variables are absent
		}
		l.put(k.name, text, "variable "+name)
	}
	return l
}

var (
	linkAddress = regexp.MustCompile(`^(tcp|udp|sctp)://[^/]+:\d+$`)
	linkPort    = regexp.MustCompile(`^(.+?)_PORT(_\d+_(TCP|UDP|SCTP))?$`)
	linkPart    = regexp.MustCompile(`^(.+?)_(SERVICE_HOST|SERVICE_PORT(_\w+)?|PORT_\d+_(TCP|UDP|SCTP)(_PROTO|_PORT|_ADDR)?)$`)
)

// withoutServiceLinks leaves out the variables that Kubernetes sets for each Service in the
// namespace. For one named shop-db they are SHOP_DB_PORT=tcp://10.0.0.1:5432,
// SHOP_DB_SERVICE_HOST=10.0.0.1 and several more, which can be the variables of keys.
func withoutServiceLinks(environment map[string]string) map[string]string {
	addresses := map[string]string{} // of each Service, by the beginning of its variables
	for name, value := range environment {
		if match := linkPort.FindStringSubmatch(name); match != nil && linkAddress.MatchString(value) {
			addresses[match[1]] += value + " "
		}
	}
	rest := maps.Clone(environment)
	for name, value := range environment {
		// A value that is no part of the Service's address was set by the user.
		match := linkPart.FindStringSubmatch(name)
		if match == nil || value == "" || !strings.Contains(addresses[match[1]], value) {
			continue
		}
		delete(rest, name)
		if port := match[1] + "_PORT"; linkAddress.MatchString(environment[port]) {
			delete(rest, port)
		}
	}
	return rest
}
