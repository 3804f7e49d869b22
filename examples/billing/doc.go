// Package billing holds the tests of the billing example, which is an API and a worker on
// PostgreSQL and NATS. docs/billing.md describes it.
package billing
