package gateway

import (
	"errors"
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
// it holds, so this reads its fields.
func routesOf(mux *runtime.ServeMux) (routes []string, err error) {
	defer func() {
		if recover() != nil {
			err = errors.New("this version of grpc-gateway is not supported: its routes cannot be read")
		}
	}()
	for method, handlers := range reflect.ValueOf(mux).Elem().FieldByName("handlers").Seq2() {
		for _, handler := range handlers.Seq2() {
			routes = append(routes, method.String()+" "+shapeOf(handler.FieldByName("pat")))
		}
	}
	slices.Sort(routes)
	return routes, nil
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
