version: "2"
sql:
  - engine: postgresql
    schema: migrations
    queries: queries.sql
    gen:
      go: {package: sqlctest, out: ., sql_package: pgx/v5}
