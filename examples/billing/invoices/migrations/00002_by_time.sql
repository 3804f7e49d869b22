-- +goose NO TRANSACTION
-- +goose Up
DROP INDEX CONCURRENTLY IF EXISTS invoices_by_time;
CREATE INDEX CONCURRENTLY invoices_by_time ON invoices (issued_at);

-- +goose Down
DROP INDEX CONCURRENTLY invoices_by_time;
