package postgres

import "context"

// Check runs the readiness check now.
func (db *DB) Check(ctx context.Context) error { return db.check(ctx) }
