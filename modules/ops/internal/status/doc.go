// Package status builds the status document, and shows it as a page or as text.
//
// The server encodes a [document] as JSON. The page and the status command both decode that
// JSON and arrange it as a [view], so neither can show anything that the JSON does not hold.
package status
