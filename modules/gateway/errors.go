package gateway

import (
	"context"
	"errors"
	"fmt"
	"math"
	"net/http"
	"slices"
	"strconv"
	"strings"
	"time"

	"github.com/grpc-ecosystem/grpc-gateway/v2/runtime"
	"google.golang.org/genproto/googleapis/rpc/errdetails"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/metadata"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/proto"

	"github.com/keelson/keelson/lifecycle"
	"github.com/keelson/keelson/modules/overload"
)

// writeError answers a request that failed before its reply began.
func (g *Gateway) writeError(ctx context.Context, mux *runtime.ServeMux, m runtime.Marshaler, w http.ResponseWriter, r *http.Request, err error) {
	if x := exchangeOf(ctx); x != nil && x.body.err() != nil {
		err = x.body.err()
	}
	// Whoever chose an HTTP status has also chosen the text.
	if _, chosen := errors.AsType[*runtime.HTTPStatusError](err); !chosen {
		sent := g.statusForClient(ctx, err)
		if x := exchangeOf(ctx); x != nil {
			x.failure = sent
		}
		err = sent.Err()
	}
	runtime.DefaultHTTPErrorHandler(ctx, mux, m, w, r, err)
}

// statusForClient hides the errors that arise in the gateway itself, such as in a
// marshaler, as the gRPC server hides those of its methods.
func (g *Gateway) statusForClient(ctx context.Context, err error) *status.Status {
	method, _ := runtime.RPCMethod(ctx)
	return g.errors.ForClient(ctx, method, err)
}

// hideConnectionError replaces the error of a call that did not reach the remote server,
// or lost it, since its text has the server's address. Such a call has no trailers.
func (g *Gateway) hideConnectionError(ctx context.Context, x *exchange, err error, trailer metadata.MD) error {
	if x.gen.remote == nil || status.Code(err) != codes.Unavailable || len(trailer) > 0 {
		return err
	}
	return g.statusForClient(ctx, fmt.Errorf("%w: %s", lifecycle.ErrUnavailable, status.Convert(err).Message())).Err()
}

// explain returns what the generated code is to get for the error of a call. It finds
// the failures that are the request's fault, though their codes do not say so.
func (x *exchange) explain(err error, request any) error {
	if err == nil {
		return nil
	}
	failure, isStatus := status.FromError(err)
	switch {
	case !isStatus:
	case failure.Code() == codes.ResourceExhausted && isOversize(failure.Message()):
		x.body.refuse(http.StatusRequestEntityTooLarge, err)
	case failure.Code() == codes.Internal: // such as a path or a query that is not UTF-8
		if m, is := request.(proto.Message); is {
			if _, invalid := proto.Marshal(m); invalid != nil {
				return status.Error(codes.InvalidArgument, invalid.Error())
			}
		}
	}
	return err
}

// isOversize recognises grpc-go's own refusal. If the wording changes, the reply is 429.
func isOversize(message string) bool {
	return strings.HasPrefix(message, "grpc: received message larger than max")
}

// completeErrorHeaders adds what HTTP expects beside an error status.
func (x *exchange) completeErrorHeaders(code int) {
	h := x.Header()
	if code == http.StatusUnauthorized {
		// grpc-gateway puts the status's message here, which is no challenge.
		challenges := slices.DeleteFunc(h["Www-Authenticate"], func(value string) bool { return value == x.failure.Message() })
		if len(challenges) == 0 {
			challenges = []string{"Bearer"}
		}
		h["Www-Authenticate"] = challenges
	}
	if delay, known := retryDelay(x.failure); known && h["Retry-After"] == nil {
		h.Set("Retry-After", strconv.Itoa(int(math.Ceil(max(delay.Seconds(), 0)))))
	}
}

// retryDelay returns the delay that a status asks for. A remote server's refusal has no
// details, which would make it dearer, and is known by its text.
func retryDelay(failure *status.Status) (delay time.Duration, known bool) {
	for _, detail := range failure.Details() {
		if retry, is := detail.(*errdetails.RetryInfo); is {
			return retry.GetRetryDelay().AsDuration(), true
		}
	}
	return overload.RetryAfter, failure.Code() == codes.Unavailable && failure.Message() == overload.ErrOverloaded.Error()
}
