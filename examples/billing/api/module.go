// Package api serves billing over gRPC and REST.
package api

import (
	"context"
	"crypto/subtle"
	"net/http"

	"buf.build/go/protovalidate"
	"github.com/grpc-ecosystem/go-grpc-middleware/v2/interceptors/auth"
	validation "github.com/grpc-ecosystem/go-grpc-middleware/v2/interceptors/protovalidate"
	"github.com/rs/cors"
	"go.uber.org/fx"
	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/keelson/keelson/examples/billing/billingpb"
	"github.com/keelson/keelson/kernel"
	"github.com/keelson/keelson/kernel/config"
	"github.com/keelson/keelson/modules/gateway"
	"github.com/keelson/keelson/modules/grpcserver"
	"github.com/keelson/keelson/modules/httpserver"
)

// Module needs invoices.Module.
var Module = fx.Module("api",
	kernel.Config("api", Config{Origins: []string{"http://localhost:3000"}}),
	httpserver.Module, grpcserver.Module, gateway.Module,
	grpcserver.Service(billingpb.RegisterBillingServer, newServer),
	gateway.Service(billingpb.RegisterBillingHandlerClient, billingpb.NewBillingClient),
	grpcserver.UnaryInterceptor(newAuthentication),
	grpcserver.UnaryInterceptor(validation.UnaryServerInterceptor(protovalidate.GlobalValidator)),
	httpserver.Middleware(newCORS),
)

// Config is the section "api".
type Config struct {
	Token   config.Secret `help:"the bearer token that callers need; without one, every call is refused"`
	Origins []string      `live:"false" help:"origins whose pages may call the API; an empty list allows all"`
}

func newAuthentication(cfg *config.Live[Config]) grpc.UnaryServerInterceptor {
	return auth.UnaryServerInterceptor(func(ctx context.Context) (context.Context, error) {
		token, err := auth.AuthFromMD(ctx, "bearer")
		if err != nil || token == "" || subtle.ConstantTimeCompare([]byte(token), []byte(cfg.Current().Token)) != 1 {
			return nil, status.Error(codes.Unauthenticated, "the bearer token is missing or wrong")
		}
		return ctx, nil
	})
}

func newCORS(cfg Config) func(http.Handler) http.Handler {
	return cors.New(cors.Options{AllowedOrigins: cfg.Origins, AllowedMethods: []string{"GET", "PUT"}, AllowedHeaders: []string{"Authorization", "Content-Type"}}).Handler
}
