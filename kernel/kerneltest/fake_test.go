package kerneltest_test

import (
	"bytes"
	"fmt"
	"io"
	"runtime"
	"slices"
	"strings"
	"testing"
	"testing/synctest"
)

// fakeT keeps what a test would have reported.
type fakeT struct {
	testing.TB
	report   strings.Builder
	log      bytes.Buffer
	cleanups []func()
}

func (f *fakeT) Errorf(format string, args ...any) { fmt.Fprintf(&f.report, format+"\n", args...) }
func (f *fakeT) Fatalf(format string, args ...any) { f.Errorf(format, args...); f.FailNow() }
func (f *fakeT) FailNow()                          { runtime.Goexit() }
func (f *fakeT) Cleanup(cleanup func())            { f.cleanups = append(f.cleanups, cleanup) }
func (f *fakeT) Output() io.Writer                 { return &f.log }

// play runs a test and its cleanups in a bubble. What is stuck on release is freed after.
func play(t *testing.T, test func(t testing.TB, release <-chan struct{})) *fakeT {
	f := &fakeT{}
	synctest.Test(t, func(t *testing.T) {
		f.TB = t
		release, done := make(chan struct{}), make(chan struct{})
		defer close(release)
		go func() {
			defer close(done)
			test(f, release)
		}()
		<-done
		for _, cleanup := range slices.Backward(f.cleanups) {
			cleanup()
		}
	})
	return f
}

// reported checks that the report holds every text, or is empty if there are none.
func (f *fakeT) reported(t *testing.T, texts ...string) {
	t.Helper()
	got := f.report.String()
	if len(texts) == 0 && got != "" {
		t.Errorf("the test failed:\n%s", got)
	}
	for _, text := range texts {
		if !strings.Contains(got, text) {
			t.Errorf("the report lacks %q:\n%s", text, got)
		}
	}
}
