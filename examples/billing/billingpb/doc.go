// Package billingpb is the code that "make generate" writes for billing.proto.
package billingpb
