// Package browsertest drives the status page in headless Chromium. It is a module of
// its own to keep the driver out of users' dependencies.
//
// With SCREENSHOTS set to a directory, the tests save what they see there.
package browsertest
