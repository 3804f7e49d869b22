package api

import (
	"context"
	"errors"

	"github.com/jackc/pgx/v5"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/keelson/keelson/examples/billing/billingpb"
	"github.com/keelson/keelson/examples/billing/invoices"
)

type server struct {
	billingpb.UnimplementedBillingServer
	store *invoices.Store
}

func newServer(store *invoices.Store) *server { return &server{store: store} }

func (s *server) Issue(ctx context.Context, req *billingpb.IssueRequest) (*billingpb.Invoice, error) {
	invoice, err := s.store.Issue(ctx, &billingpb.Invoice{Id: req.Id, Customer: req.Customer, Cents: req.Cents})
	if errors.Is(err, invoices.ErrConflict) {
		return nil, status.Error(codes.AlreadyExists, err.Error())
	}
	return invoice, err
}

func (s *server) Get(ctx context.Context, req *billingpb.GetRequest) (*billingpb.Invoice, error) {
	invoice, err := s.store.Get(ctx, req.Id)
	if errors.Is(err, pgx.ErrNoRows) {
		return nil, status.Error(codes.NotFound, "there is no such invoice")
	}
	return invoice, err
}
