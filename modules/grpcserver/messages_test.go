package grpcserver

import (
	"bytes"
	"encoding/binary"
	"errors"
	"testing"

	"golang.org/x/net/http2"
	"pgregory.net/rapid"

	"github.com/keelson/keelson/modules/overload"
)

func TestMessageSizesAreFoundHoweverFramesArePaddedAndSplit(t *testing.T) {
	rapid.Check(t, func(t *rapid.T) {
		sizes := rapid.SliceOfN(rapid.SampledFrom([]int{0, 3, 300, overload.SmallRequest + 1}), 0, 4).Draw(t, "sizes")
		var messages, wire bytes.Buffer
		for _, size := range sizes {
			messages.Write(binary.BigEndian.AppendUint32([]byte{0}, uint32(size)))
			messages.Write(bytes.Repeat([]byte{0xff}, size))
		}
		framer := http2.NewFramer(&wire, nil)
		for last := false; !last; {
			data := messages.Next(rapid.SampledFrom([]int{16384, 0, 2, 7}).Draw(t, "frame"))
			padding := rapid.SampledFrom([][]byte{nil, {}, make([]byte, 6)}).Draw(t, "padding")
			last = messages.Len() == 0
			if err := errors.Join(framer.WriteData(3, false, []byte("another stream")), framer.WriteDataPadded(1, last, data, padding)); err != nil {
				t.Fatal(err)
			}
		}

		in := &inbound{}
		w := &followedConn{open: map[uint32]*inbound{1: in}}
		w.in.payload = w.scanPayload
		for read := rapid.SampledFrom([]int{3, 10, 5000}).Draw(t, "read"); wire.Len() > 0; {
			w.in.scan(wire.Next(read), func(http2.FrameType, http2.Flags, uint32) {})
		}
		for _, want := range append(sizes, 0) { // the end of the stream is no large message either
			if want <= overload.SmallRequest {
				want = 0
			}
			if got, wait := in.take(); got != int64(want) || wait != nil {
				t.Fatalf("got %d, waiting %v; want %d", got, wait != nil, want)
			}
		}
	})
}
