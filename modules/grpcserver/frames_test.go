package grpcserver

import (
	"bytes"
	"slices"
	"testing"

	"golang.org/x/net/http2"
)

// FuzzFrameScanner holds the scanner to package http2's reading of the same bytes,
// however they are split between reads.
func FuzzFrameScanner(f *testing.F) {
	var call bytes.Buffer
	framer := http2.NewFramer(&call, nil)
	for _, err := range []error{
		framer.WriteSettings(),
		framer.WriteHeaders(http2.HeadersFrameParam{StreamID: 1, BlockFragment: []byte("headers"), EndHeaders: true}),
		framer.WriteData(1, true, make([]byte, 300)),
		framer.WriteWindowUpdate(1, 10),
		framer.WriteRSTStream(1, http2.ErrCodeCancel),
	} {
		if err != nil {
			f.Fatal(err)
		}
	}
	f.Add(call.Bytes(), []byte{})
	f.Add(call.Bytes(), []byte{1})
	f.Add(call.Bytes()[:call.Len()-2], []byte{9, 0, 8, 200})
	f.Add(bytes.Repeat([]byte{0xff}, 30), []byte{4})
	f.Add(make([]byte, 31), []byte{10, 8})

	type frame struct {
		kind   http2.FrameType
		flags  http2.Flags
		stream uint32
	}
	f.Fuzz(func(t *testing.T, input, readSizes []byte) {
		var want []frame
		wantBetween := false
		for rest := bytes.NewBuffer(input); rest.Len() > 0; {
			header, err := http2.ReadFrameHeader(rest)
			wantBetween = err == nil && len(rest.Next(int(header.Length))) == int(header.Length)
			if err == nil {
				want = append(want, frame{header.Type, header.Flags, header.StreamID})
			}
		}

		var got []frame
		scanner := frameScanner{skip: len(http2.ClientPreface)}
		rest := bytes.NewBuffer(append([]byte(http2.ClientPreface), input...))
		readSizes = append(slices.Clone(readSizes), 1) // so that each round reads something
		for i := 0; rest.Len() > 0; i++ {
			scanner.scan(rest.Next(int(readSizes[i%len(readSizes)])), func(kind http2.FrameType, flags http2.Flags, stream uint32) {
				got = append(got, frame{kind, flags, stream})
			})
		}
		if !slices.Equal(got, want) || scanner.between() != wantBetween {
			t.Errorf("got %v, between frames %v; want %v, %v", got, scanner.between(), want, wantBetween)
		}
	})
}
