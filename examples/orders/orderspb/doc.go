// Package orderspb is the API of the orders example, generated from orders.proto by
// "make generate".
package orderspb
