package main

import (
	"errors"
	"strings"
	"testing"
	"testing/synctest"
	"time"
)

func TestWorkersRideOutARestartOfTheStore(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		var out strings.Builder
		c, err := build(&out, []string{"acme", "globex"})
		if err := errors.Join(err, c.Start(t.Context())); err != nil {
			t.Fatal(err)
		}
		time.Sleep(1500 * time.Millisecond)
		err = c.Restart(t.Context(), "store")
		time.Sleep(time.Second)
		if err := errors.Join(err, c.Stop(t.Context()), c.Wait().Err()); err != nil {
			t.Fatal(err)
		}
		for _, tenant := range []string{"acme", "globex"} {
			if n := strings.Count(out.String(), tenant); n != 3 {
				t.Errorf("%s worked %d times in 2.5 s, want 3", tenant, n)
			}
		}
	})
}
