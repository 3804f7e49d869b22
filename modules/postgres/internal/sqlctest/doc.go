// Package sqlctest is what sqlc generates from a goose migration, for the tests of package postgres.
// To write it again, run "sqlc generate" in this folder.
package sqlctest
