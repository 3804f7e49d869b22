package cases

import (
	"context"
	"os"
)

type ignoring struct{ a, b, c, d, e *os.File }

func (i *ignoring) Run(_ context.Context, ready func()) error {
	ready()
	i.a.Close() //keelson:ignore singleuse the owner reopens it
	i.b.Close() // want `the file i.b`
	//keelson:ignore singleuse the owner reopens it
	i.c.Close()
	//keelson:ignore ready another analyzer
	i.d.Close() // want `the file i.d`
	//keelson:ignore singleuse
	return i.e.Close() // want `the file i.e.*needs a reason`
}
