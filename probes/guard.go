package probes

import (
	"errors"
	"fmt"
	"path"
	"regexp"
	"runtime"
	"runtime/debug"
	"strings"
)

// Guard calls f, which is code that Keelson does not control, and then calls done
// with its result, exactly once and on the same goroutine. A panic or a
// runtime.Goexit in f arrives as a [*PanicError]. So does an error whose own methods
// panic, as those of a nil pointer returned as an error do, so done can safely print
// and unwrap whatever it is given.
//
// The result goes to a function because nothing can return after runtime.Goexit: the
// goroutine ends once done has returned. Guard allocates nothing while f succeeds.
//
// It is in this package because checks need it too, and every other package can
// import this one.
func Guard(f func() error, done func(error)) {
	var err error
	returned := false
	defer func() {
		if !returned {
			err = newPanicError(recover())
		}
		done(err)
	}()
	err = f()
	if err != nil {
		err = readable(err)
	}
	returned = true
}

// newPanicError must be called from a deferred function, where the stack of the
// panic is still there to read.
func newPanicError(value any) error {
	if err, isError := value.(error); isError {
		if _, unreadable := readable(err).(*PanicError); unreadable { //nolint:errorlint // only readable's own result matters
			value = fmt.Sprint(value) // fmt contains a panic in Error, but errors.Is does not
		}
	}
	return &PanicError{Value: value, Stack: string(debug.Stack())}
}

// readable returns err, or a replacement if unwrapping or printing it panics.
func readable(err error) (safe error) {
	defer func() {
		if recover() != nil {
			value := fmt.Sprintf("returned an error that panics when read, such as a nil pointer (%T)", err)
			safe = &PanicError{Value: value, Stack: string(debug.Stack())}
		}
	}()
	// This search also calls every Unwrap method on the way.
	if _, waits := errors.AsType[collectsStack](err); !waits {
		_ = err.Error()
	}
	return err
}

// collectsStack is an error such as lifecycle.AbandonedError, whose text waits for a
// goroutine profile. Reading it here could make a service miss its stop deadline.
type collectsStack interface {
	error
	Stack() string
	Unwrap() error
}

// PanicError is a panic or a runtime.Goexit that [Guard] has contained.
type PanicError struct {
	Value any // nil for runtime.Goexit
	Stack string
}

func (e *PanicError) Error() string {
	text := "called runtime.Goexit"
	if e.Value != nil {
		text = fmt.Sprint("panic: ", e.Value)
	}
	line := UserLine(e.Stack)
	if line != "" {
		text += ", at " + line
	}
	return text
}

// Unwrap returns the panic's value, if that is an error.
func (e *PanicError) Unwrap() error {
	err, _ := e.Value.(error)
	return err
}

var (
	framePattern   = regexp.MustCompile(`(?m)^(\S+).*\n\t(.+:\d+)`)
	runtimePattern = regexp.MustCompile(`^(panic\(|created$|internal/|` +
		`(runtime(/\w+)?|sync|time|context|syscall|os|io|net|bufio|reflect|testing)\.)`)
)

// UserLine returns "folder/file.go:line" for the innermost frame of a traceback that
// belongs neither to the runtime nor to packages probes and lifecycle. If there is no
// such frame it returns "".
func UserLine(stack string) string {
	// Our frames are recognised by their file, since inlining names a closure after
	// its caller.
	_, thisFile, _, _ := runtime.Caller(0)
	root := path.Dir(path.Dir(thisFile))
	for _, frame := range framePattern.FindAllStringSubmatch(stack, -1) {
		function, location := frame[1], frame[2]
		inCore := strings.HasPrefix(location, root+"/probes/") || strings.HasPrefix(location, root+"/lifecycle/")
		ours := inCore && !strings.Contains(location, "_test.go:")
		if !ours && !runtimePattern.MatchString(function) {
			folder, file := path.Split(location)
			return path.Base(folder) + "/" + file
		}
	}
	return ""
}
