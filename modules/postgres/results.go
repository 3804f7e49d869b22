package postgres

import (
	"cmp"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgconn"
	"github.com/jackc/pgx/v5/pgtype"
)

// pgx reports many errors only when a result is read. These types pass those through [DB.classify].

type classifiedRow struct {
	row pgx.Row
	db  *DB
}

func (r classifiedRow) Scan(dest ...any) error { return r.db.classify(r.row.Scan(dest...)) }

type classifiedRows struct {
	pgx.Rows
	db *DB
}

func (r classifiedRows) Err() error { return r.db.classify(r.Rows.Err()) }

type classifiedBatch struct {
	pgx.BatchResults
	db *DB
}

func (b classifiedBatch) Exec() (pgconn.CommandTag, error) {
	tag, err := b.BatchResults.Exec()
	return tag, b.db.classify(err)
}

func (b classifiedBatch) Query() (pgx.Rows, error) {
	rows, err := b.BatchResults.Query()
	return classifiedRows{rows, b.db}, b.db.classify(err)
}

func (b classifiedBatch) QueryRow() pgx.Row { return classifiedRow{b.BatchResults.QueryRow(), b.db} }
func (b classifiedBatch) Close() error      { return b.db.classify(b.BatchResults.Close()) }

// lastRow is the last result of a batch, which reading it closes.
type lastRow struct{ results pgx.BatchResults }

func (r lastRow) Scan(dest ...any) error {
	return cmp.Or(r.results.QueryRow().Scan(dest...), r.results.Close())
}

// failedRows is the result of a query that was never sent.
type failedRows struct{ err error }

func (r failedRows) Err() error                                 { return r.err }
func (r failedRows) Scan(...any) error                          { return r.err }
func (r failedRows) Values() ([]any, error)                     { return nil, r.err }
func (failedRows) Close()                                       {}
func (failedRows) Next() bool                                   { return false }
func (failedRows) CommandTag() pgconn.CommandTag                { return pgconn.CommandTag{} }
func (failedRows) FieldDescriptions() []pgconn.FieldDescription { return nil }
func (failedRows) RawValues() [][]byte                          { return nil }
func (failedRows) TypeMap() *pgtype.Map                         { return nil }
func (failedRows) Conn() *pgx.Conn                              { return nil }
