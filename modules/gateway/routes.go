package gateway

import (
	"reflect"
	"slices"
	"strings"

	"github.com/grpc-ecosystem/grpc-gateway/v2/runtime"
	"github.com/grpc-ecosystem/grpc-gateway/v2/utilities"
)

// routesOf lists a mux's routes, as "GET /v1/things/*". Variables lose their names, so
// two routes that match the same requests read the same.
//
// The mux lets a later route shadow an earlier one in silence, and does not say what
// it holds, so this reads its fields. Another version may have other fields, so the
// reading is first tried on a known route.
func routesOf(mux any) (routes []string, readable bool) {
	known := runtime.NewServeMux()
	if err := known.HandlePath("GET", "/a/{b}/c/{d=**}:e", nil); err != nil {
		return nil, false
	}
	if routes, _ := readRoutes(known); !slices.Equal(routes, []string{"GET /a/*/c/**:e"}) {
		return nil, false
	}
	return readRoutes(mux)
}

func readRoutes(mux any) (routes []string, readable bool) {
	defer func() {
		if recover() != nil {
			routes, readable = nil, false
		}
	}()
	for method, handlers := range reflect.ValueOf(mux).Elem().FieldByName("handlers").Seq2() {
		for _, handler := range handlers.Seq2() {
			routes = append(routes, method.String()+" "+shapeOf(handler.FieldByName("pat")))
		}
	}
	slices.Sort(routes)
	return routes, true
}

func shapeOf(pattern reflect.Value) string {
	var segments []string
	for _, op := range pattern.FieldByName("ops").Seq2() {
		switch utilities.OpCode(op.FieldByName("code").Int()) {
		case utilities.OpPush:
			segments = append(segments, "*")
		case utilities.OpPushM:
			segments = append(segments, "**")
		case utilities.OpLitPush:
			segments = append(segments, pattern.FieldByName("pool").Index(int(op.FieldByName("operand").Int())).String())
		}
	}
	shape := "/" + strings.Join(segments, "/")
	if verb := pattern.FieldByName("verb").String(); verb != "" {
		shape += ":" + verb
	}
	return shape
}
