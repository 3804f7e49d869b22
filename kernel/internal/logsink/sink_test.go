package logsink_test

import (
	"bytes"
	"io"
	"os"
	"testing"

	"github.com/keelson/keelson/kernel/internal/logsink"
)

func TestLinesAreLostOnlyWhenABlockedStopOutgrowsTheQueue(t *testing.T) {
	for stopping, wantLoss := range map[bool]bool{false: false, true: true} {
		r, w, err := os.Pipe()
		if err != nil {
			t.Fatal(err)
		}
		const lines = 200
		line := bytes.Repeat([]byte("x"), 64<<10)
		sink, written := logsink.New(w), make(chan struct{})
		sink.SetStopping(stopping)
		go func() {
			defer close(written)
			for range lines {
				_, _ = sink.Write(line)
			}
		}()
		lost := int64(0)
		if stopping {
			<-written // with no reader
			_ = sink.Sync()
			lost = sink.Dropped()
		}
		if _, err := io.CopyN(io.Discard, r, (lines-lost)*int64(len(line))); err != nil {
			t.Error(err)
		}
		<-written
		lost += sink.Dropped()
		if (lost > 0) != wantLoss {
			t.Errorf("stopping is %v, and %d lines were lost", stopping, lost)
		}
		r.Close()
		w.Close()
	}
}
