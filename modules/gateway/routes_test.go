package gateway

import "testing"

// Only another version of grpc-gateway could show this from outside.
func TestAMuxWithOtherFieldsHasNoReadableRoutes(t *testing.T) {
	type route struct{ pattern string }
	for _, mux := range []any{
		&struct{ routes map[string][]route }{},
		&struct{ handlers map[string][]route }{map[string][]route{"GET": {{"/"}}}},
	} {
		if routes, readable := routesOf(mux); readable || routes != nil {
			t.Errorf("%T: got %v", mux, routes)
		}
	}
}
