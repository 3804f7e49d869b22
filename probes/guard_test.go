package probes_test

import (
	"errors"
	"fmt"
	"io"
	"io/fs"
	"runtime"
	"strings"
	"testing"

	"github.com/keelson/keelson/probes"
)

func TestGuardGivesAReadableErrorHoweverTheCodeEnds(t *testing.T) {
	var nilPointer error = (*fs.PathError)(nil)
	for _, test := range []struct {
		want string
		f    func() error
	}{
		{"panic: EOF, at probes/guard_test.go:", func() error { panic(io.EOF) }},
		{"panic: <nil>", func() error { panic(nilPointer) }},
		{"called runtime.Goexit", func() error { runtime.Goexit(); return nil }},
		{"a nil pointer (*fs.PathError)", func() error { return nilPointer }},
		{"a nil pointer", func() error { return fmt.Errorf("open: %w", nilPointer) }},
		{"a nil pointer", func() error { return errors.Join(io.EOF, nilPointer) }},
	} {
		result := make(chan error)
		go probes.Guard(test.f, func(err error) { result <- err })
		err := <-result
		_, panicked := errors.AsType[*probes.PanicError](err)
		if !panicked || errors.Is(err, fs.ErrClosed) || !strings.Contains(err.Error(), test.want) {
			t.Errorf("got %v, want a PanicError with %q", err, test.want)
		}
	}
}

func TestGuardPassesOnAnOrdinaryResultAndAllocatesNothing(t *testing.T) {
	var got error
	probes.Guard(func() error { return io.EOF }, func(err error) { got = err })
	if !errors.Is(got, io.EOF) {
		t.Errorf("got %v", got)
	}
	allocations := testing.AllocsPerRun(10, func() {
		probes.Guard(func() error { return nil }, func(err error) { got = err })
	})
	if got != nil || allocations != 0 {
		t.Errorf("got %v with %v allocations", got, allocations)
	}
}
