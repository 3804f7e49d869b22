package postgres

import (
	"context"
	"strings"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgxpool"

	"github.com/keelson/keelson/modules/spans"
)

// observer is the pool's pgx tracer. It makes spans, notices refused credentials, and serves [NotifyAfter].
type observer struct {
	db     *DB
	server *pgx.ConnConfig
}

func (*observer) TraceConnectStart(ctx context.Context, _ pgx.TraceConnectStartData) context.Context {
	return ctx
}

func (o *observer) TraceConnectEnd(_ context.Context, data pgx.TraceConnectEndData) {
	o.db.loginRefused.Store(credentialsRefused(data.Err))
	if data.Err == nil {
		data.Conn.PgConn().CustomData()[afterTxKey] = new([]chan<- struct{})
	}
}

func (*observer) TraceRelease(_ *pgxpool.Pool, data pgxpool.TraceReleaseData) {
	if waiting := afterTx(data.Conn); waiting != nil {
		for _, ch := range *waiting {
			notify(ch)
		}
		*waiting = (*waiting)[:0]
	}
}

func (o *observer) TraceQueryStart(ctx context.Context, _ *pgx.Conn, data pgx.TraceQueryStartData) context.Context {
	return o.startSpan(ctx, data.SQL)
}

func (o *observer) TraceQueryEnd(ctx context.Context, _ *pgx.Conn, data pgx.TraceQueryEndData) {
	o.endSpan(ctx, data.Err)
}

func (o *observer) TraceBatchStart(ctx context.Context, _ *pgx.Conn, data pgx.TraceBatchStartData) context.Context {
	return o.startSpan(ctx, batchText(data.Batch.QueuedQueries))
}

// batchText is the statement itself for one that goes with its transaction's begin or commit.
func batchText(queries []*pgx.QueuedQuery) string {
	switch {
	case len(queries) != 2:
	case strings.HasPrefix(queries[0].SQL, "begin"):
		return queries[1].SQL
	case queries[1].SQL == "commit":
		return queries[0].SQL
	}
	return "BATCH"
}

func (*observer) TraceBatchQuery(context.Context, *pgx.Conn, pgx.TraceBatchQueryData) {}

func (o *observer) TraceBatchEnd(ctx context.Context, _ *pgx.Conn, data pgx.TraceBatchEndData) {
	o.endSpan(ctx, data.Err)
}

func (o *observer) TraceCopyFromStart(ctx context.Context, _ *pgx.Conn, data pgx.TraceCopyFromStartData) context.Context {
	return o.startSpan(ctx, "COPY "+data.TableName.Sanitize())
}

func (o *observer) TraceCopyFromEnd(ctx context.Context, _ *pgx.Conn, data pgx.TraceCopyFromEndData) {
	o.endSpan(ctx, data.Err)
}

type spanKey struct{}

// startSpan begins no trace of its own, since a loop that polls a table would make one each time.
// The span has the statement's text, and never its arguments.
func (o *observer) startSpan(ctx context.Context, sql string) context.Context {
	tracer := o.db.tracer
	if tracer == nil || tracer.LogFields(ctx) == nil {
		return ctx
	}
	ctx, span := tracer.Start(ctx, spanName(sql), spans.Client)
	span.SetString("db.system.name", "postgresql")
	span.SetString("db.namespace", o.server.Database)
	span.SetString("db.query.text", sql)
	span.SetString("server.address", o.server.Host)
	span.SetInt("server.port", int(o.server.Port))
	return context.WithValue(ctx, spanKey{}, span)
}

func (*observer) endSpan(ctx context.Context, err error) {
	span, started := ctx.Value(spanKey{}).(spans.Span)
	if !started {
		return
	}
	if code := sqlState(err); code != "" {
		span.SetString("db.response.status_code", code)
		span.SetString("error.type", code)
	}
	span.End(err)
}

// spanName is the name that sqlc gave the statement, or else its first word.
func spanName(sql string) string {
	rest, named := strings.CutPrefix(sql, "-- name:")
	for word := range strings.FieldsSeq(rest) {
		if named {
			return word
		}
		return strings.ToUpper(word)
	}
	return "postgresql"
}
